import contextlib
import os
import shutil
from types import SimpleNamespace

import pytest

from estimator_cls.serving.server import ModelSource, Server, ServerOptions
from estimator_cls.serving.server.config_files import read_model_config
from tests.serving import exports


@pytest.fixture(scope="session")
def models(built_once):
    return built_once("protocol_models", exports.save_protocol_models)


@pytest.fixture(scope="session")
def classifier(models):
    return models / "m" / "1"


@pytest.fixture
def classifier_copy(classifier, tmp_path):
    return shutil.copytree(classifier, tmp_path / "base" / "1")


@pytest.fixture(scope="session")
def scalers(models):
    """Two versions, by the factor that they multiply with."""
    return {factor: models / "scaler" / str(factor) for factor in (1, 2)}


@pytest.fixture(scope="session")
def built_in(models):
    options = ServerOptions(grpc_port=0, rest_port=0, allow_labels_for_unavailable_versions=True)
    with Server(read_model_config(models / "models.config"), options) as server:
        yield server


@pytest.fixture(scope="session")
def protocol_server(request):
    """The built-in server, or the real one that the environment names; see docs/serving.md."""
    rest, grpc = os.environ.get("TF_SERVING_REST_URL"), os.environ.get("TF_SERVING_GRPC_ADDRESS")
    if rest or grpc:
        return SimpleNamespace(rest_url=rest, grpc_address=grpc)
    return request.getfixturevalue("built_in")


@pytest.fixture
def rest_url(protocol_server):
    return protocol_server.rest_url or pytest.skip("TF_SERVING_REST_URL is not set")


@pytest.fixture
def serve():
    """Starts a server that looks for versions only when the test calls `poll`."""
    with contextlib.ExitStack() as stack:

        def start(source, **options):
            source = source if isinstance(source, ModelSource) else ModelSource("model", source)
            options = {"grpc_port": 0, "rest_port": 0, "poll_seconds": 0, **options}
            return stack.enter_context(Server([source], ServerOptions(**options)))

        yield start
