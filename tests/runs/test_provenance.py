"""A model says where it came from, wherever it has been taken."""

import json
import shutil

import pytest

from estimator_cls import api, describe
from estimator_cls.config import Config, load_config
from estimator_cls.errors import InputError
from estimator_cls.runs.model_paths import find_export
from estimator_cls.runs.provenance import shareable_recipe, with_card
from estimator_cls.serving.server import ModelSource, Server, ServerOptions

pytest_plugins = ["tests.formats.shared"]


def served(model):
    return Server([ModelSource.from_model("model", model)], ServerOptions(grpc_port=0, rest_port=0))


def facts(model):
    return api.describe(model=model).to_json() | {"source": None}


def test_the_id_survives_pushing_converting_and_serving(trained_run, converted, tmp_path):
    own = facts(trained_run)
    assert (own["origin"]["run"], own["origin"]["images"]) == ("colours", 45)
    assert own["origin"]["recipe"]["train.max_steps"] == 60
    assert own["figures"]["sample"]["split"] == "test"

    assert api.validate(trained_run, push_to=tmp_path / "pushed").passed
    assert facts(tmp_path / "pushed") == own
    with served(tmp_path / "pushed") as server:
        assert facts(server.rest_url) == facts(server.grpc_address) == own

    for file in (converted("tflite", "int8").path, converted("onnx").path):
        assert (facts(file)["id"], facts(file)["origin"]) == (own["id"], own["origin"])
    with served(file) as server:
        assert facts(server.rest_url) == facts(file)


@pytest.mark.slow
def test_each_checkpoint_has_its_own_id_however_often_it_is_exported(trained_run, tmp_path):
    best = api.describe(model=trained_run)
    for step in (30, 60):
        again = api.export(trained_run / f"checkpoints/{step}", tmp_path / str(step))
        assert (api.describe(model=again.path).id == best.id) == (step == best.manifest.step)


def test_an_export_names_no_path(trained_run, image_folder):
    for file in filter(lambda path: path.is_file(), find_export(trained_run).rglob("*")):
        assert str(image_folder.parents[1]).encode() not in file.read_bytes(), file
    settings = {
        "data.path": "photos",
        "data.image_root": "s3://bucket/photos",
        "model.network": "hf://someone/private",
        "train.warm_start.path": "earlier",
        "plugins.options": {"token": "hunter2"},
        "train.optimizer.name": "sgd",
        "model.image_size": 64,
    }
    recipe = shareable_recipe(load_config(overrides=settings, base=Config()))
    assert recipe == {"train.optimizer.name": "sgd", "model.image_size": [64, 64]}


def test_a_solved_heads_recipe_has_nothing_of_gradient_steps(default_run):
    recipe = facts(default_run)["origin"]["recipe"]
    assert "train.ridge_penalty" in recipe
    assert not {"train.epochs", "train.learning_rate", "train.layer_decay"} & recipe.keys()


def test_the_command_prints_it_and_says_when_it_cannot(trained_run, tmp_path, capsys):
    assert describe.main([f"--model={trained_run}"]) == 0
    printed = capsys.readouterr().out
    assert describe.main([f"--model={trained_run}", "--json"]) == 0
    assert f"Id:       {json.loads(capsys.readouterr().out)['id']}\n" in printed
    assert "the run colours, step" in printed and "on 9 test images" in printed
    assert describe.main([f"--model={trained_run}", "--data=photos"]) == 2
    with pytest.raises(InputError, match="either `data` or `model`"):
        api.describe("photos", model=trained_run)

    export = shutil.copytree(find_export(trained_run), tmp_path / "1")
    (export / "saved_model.pb").write_bytes(with_card(export, ""))
    with served(tmp_path) as server, pytest.raises(InputError, match="Give the export's folder"):
        api.describe(model=server.rest_url)
