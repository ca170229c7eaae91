"""A real S3 server on loopback, whose requests a test can watch, delay and fail."""

import logging
import threading
import uuid

import fsspec
import pytest
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

SECRET = "not-a-real-secret-0123"


class S3:
    def __init__(self):
        from moto.server import create_backend_app

        self._app = create_backend_app("s3")
        self.reset()

    def reset(self):
        # Each request as (method, path), and what may give one a status in the server's place.
        self.requests, self.interfere = [], lambda method, path: None

    def __call__(self, environ, start_response):
        request = Request(environ)
        if status := self.interfere(request.method, request.path):
            request.get_data()
            code = "AccessDenied" if status == 403 else "InternalError"
            body = f"<Error><Code>{code}</Code><Message>key {SECRET}</Message></Error>"
            return Response(body, status)(environ, start_response)
        self.requests.append((request.method, request.path))
        return self._app(environ, start_response)

    def keys(self, url):
        self.files.invalidate_cache()
        return {f"s3://{name}".removeprefix(f"{url}/") for name in self.files.find(url)}

    def contents(self, url):
        return {key: self.files.cat_file(f"{url}/{key}") for key in self.keys(url)}

    def writes(self):
        return [request for request in self.requests if request[0] not in ("GET", "HEAD")]

    def fetched(self):
        return [path for method, path in self.requests if method == "GET" and path.count("/") > 1]


@pytest.fixture(scope="module")
def s3_server():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, s3 := S3(), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
            "ACCESS_KEY_ID": "a-test-key",
            "SECRET_ACCESS_KEY": SECRET,
            "DEFAULT_REGION": "us-east-1",
            "EC2_METADATA_DISABLED": "true",
            "MAX_ATTEMPTS": "1",
        }.items():
            patch.setenv(f"AWS_{name}", value)
        (driver := fsspec.get_filesystem_class("s3")).clear_instance_cache()
        patch.setattr(driver, "retries", 1)
        patch.setattr("estimator_cls.storage.store._PAUSES", (0.01, 0.01))
        s3.files = fsspec.filesystem("s3")
        yield s3
    server.shutdown()


@pytest.fixture
def s3(s3_server, tmp_path, monkeypatch):
    """With a new, empty bucket at `url`, and a new cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    s3_server.reset()
    s3_server.url, s3_server.secret = f"s3://b{uuid.uuid4().hex}", SECRET
    s3_server.files.mkdir(s3_server.url)
    return s3_server
