"""Listing, fetching and publishing, with the habits of each kind of store."""

import threading
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

from estimator_cls import api
from estimator_cls.errors import InputError
from estimator_cls.estimator.versions import publish_version
from estimator_cls.storage import store, versions
from estimator_cls.storage.staging import delivering
from estimator_cls.storage.store import DeniedError, Store, StoreError
from estimator_cls.support import atomic

MODEL = {"saved_model.pb": b"graph", "variables/data": b"weights"}
# In a folder of its own, or the cache would pass for local copies of its images.
TABLE = "project/t.csv"
FOUND = {"blue": {"train": 2}, "red": {"train": 2}}
IMAGES = [f"{name}/{number}.png" for name in FOUND for number in (0, 2)]


def write_model(folder):
    for name, content in MODEL.items():
        atomic.write_bytes(folder / name, content)


def push(url, meanwhile=lambda number: None):
    with delivering(url, None) as folder:
        meanwhile(number := publish_version(folder, write_model).name)
    return number


def table(start):
    rows = (f"{start}{image},{image.partition('/')[0]}" for image in IMAGES)
    return "\n".join(["path,label", *rows])


def test_a_push_leaves_the_users_folders_whatever_their_names(s3):
    names = ("uploading-2023", "2023", "uploading-2023-abc", "9999999999")
    theirs = {f"{parent}{name}/a.jpg": b"mine" for name in names for parent in ("", "a/b/")}
    s3.files.pipe({f"{s3.url}/{key}": content for key, content in theirs.items()})
    assert push(s3.url) == "10000000000"
    assert s3.contents(s3.url) == theirs | {f"10000000000/{k}": v for k, v in MODEL.items()}


def test_a_later_push_clears_only_what_a_killed_one_had_listed(s3, monkeypatch):
    s3.interfere = lambda method, path: (
        500 if method in ("DELETE", "POST") or (method == "PUT" and path.endswith(".pb")) else None
    )
    with pytest.raises(StoreError):
        push(s3.url)
    s3.reset()
    left = s3.keys(s3.url)
    theirs = {f"{key.partition('/')[0]}/notes.txt" for key in left}
    s3.files.pipe({f"{s3.url}/{key}": b"mine" for key in theirs})
    first = push(s3.url)
    assert len(theirs) == 2 and left < s3.keys(s3.url)  # That upload may still be going on.
    monkeypatch.setattr(versions, "_ABANDONED_SECONDS", -60)
    pushed = {f"{number}/{name}" for number in (first, push(s3.url)) for name in MODEL}
    assert s3.keys(s3.url) == theirs | pushed


def test_a_push_never_replaces_a_version_that_came_meanwhile(s3):
    def rival(number):
        s3.files.pipe({f"{s3.url}/{number}/{name}": b"theirs" for name in MODEL})

    with pytest.raises(StoreError, match="Something else has written"):
        push(s3.url, rival)
    assert list(s3.contents(s3.url).values()) == [b"theirs"] * 2


def test_publishing_stops_short_of_a_whole_version(s3, tmp_path):
    write_model(tmp_path / "model")
    s3.files.pipe({f"{s3.url}/7/{name}": b"theirs" for name in MODEL})
    with pytest.raises(StoreError, match="has taken the number"):
        versions.publish(Store(s3.url), tmp_path / "model", "7")
    assert list(s3.contents(s3.url).values()) == [b"theirs"] * 2


@pytest.mark.parametrize("spelling", ["red//{}", "/red/{}"])
def test_a_key_with_two_slashes_keeps_its_class(s3, image_folder, spelling):
    rows = ["path,label"]
    for image in IMAGES:
        name, _, file = image.partition("/")
        url = f"{s3.url}/photos/{spelling.format(file) if name == 'red' else image}"
        s3.files.pipe_file(url, (image_folder / "val" / image).read_bytes())
        rows.append(f"{url},{name}")
    atomic.write_text(TABLE, "\n".join(rows))
    assert api.describe(f"{s3.url}/photos").classes == api.describe(TABLE).classes == FOUND


@pytest.mark.parametrize("key", ["red//0.png", "red"])
def test_a_key_that_can_have_no_copy_is_named(s3, key):
    for name in ("red/0.png", key):
        s3.files.pipe_file(f"{s3.url}/photos/{name}", b"image")
    with pytest.raises(InputError, match=f"photos/{key} cannot be copied.*Rename"):
        api.describe(f"{s3.url}/photos")


def test_a_table_needs_no_permission_to_list(s3, image_folder, caplog):
    """S3 then answers 403, and not 404, for whatever is not there."""
    files = {image: (image_folder / "val" / image).read_bytes() for image in IMAGES}
    files["t.csv"] = f"{table('')}\nred/gone.png,red".encode()
    s3.files.pipe({f"{s3.url}/{key}": content for key, content in files.items()})
    s3.interfere = lambda method, path: None if path.endswith(tuple(files)) else 403
    assert api.describe(f"{s3.url}/t.csv").classes == FOUND
    assert "Counting 1 file as missing" in caplog.text
    s3.interfere = lambda method, path: 403
    atomic.write_text(TABLE, table(f"{s3.url}/"))
    with pytest.raises(InputError, match="Check the credentials"):
        api.describe(TABLE)


def test_urls_are_fetched_for_a_table_in_a_folder_of_tables(failures):
    Path("project").rename("labels")
    assert api.describe("labels/t.csv").classes == FOUND


@pytest.fixture
def failures(s3, image_folder):
    """Serve the images of `TABLE` over HTTP. The first gets these statuses before its content."""
    statuses = []

    @Request.application
    def serve(request):
        if request.path == f"/{IMAGES[0]}" and statuses:
            return Response(status=statuses.pop())
        return Response((image_folder / f"val{request.path}").read_bytes())

    server = make_server("127.0.0.1", 0, serve, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    atomic.write_text(TABLE, table(f"http://127.0.0.1:{server.server_port}/"))
    yield statuses
    server.shutdown()


@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_busy_web_server_is_asked_again_and_has_no_missing_image(failures, status):
    failures += [status] * 2
    assert api.describe(TABLE).classes == FOUND
    failures += [status] * 100
    with pytest.raises(StoreError, match=f"blue/0.png.*{status}"):
        api.describe(TABLE)


@pytest.mark.parametrize("status", [403, 404, 410])
def test_an_image_that_a_web_server_does_not_give_is_missing(failures, status):
    failures += [status] * 100
    assert api.describe(TABLE).classes["blue"] == {"train": 1}


class LikeGcsfs(MemoryFileSystem):
    """Its `find` takes `withdirs` second, and its 403 is a plain `OSError`."""

    protocol, cachable = "fake", False

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("fake://"))

    def find(self, path, withdirs=False, detail=False, prefix="", maxdepth=None):
        return super().find(path, maxdepth, withdirs, detail)

    def cat_file(self, path):
        raise OSError(f"Forbidden: {path}\nNo access.")


class LikeAdlfs(LikeGcsfs):
    """Its `find` ignores `maxdepth`, and a copy is empty until it has been looked at thrice."""

    pending: dict
    early: list

    def find(self, path, withdirs=False, prefix="", **kwargs):
        return super().find(path, withdirs, kwargs.get("detail", False))

    def cp_file(self, source, path):
        self.pipe_file(path, b"")
        self.pending[path] = [None, None, self.store[source].getvalue()]

    def info(self, path, **kwargs):
        if self.pending.get(path) and (content := self.pending[path].pop(0)):
            self.pipe_file(path, content)
        return super().info(path, **kwargs)

    def put_file(self, file, path):
        if path.endswith(versions.GRAPH):
            self.early += [name for name, steps in self.pending.items() if steps]
        self.pipe_file(path, Path(file).read_bytes())


@pytest.fixture
def fake_store(monkeypatch):
    def make(driver):
        state = {"store": {}, "pseudo_dirs": [""], "pending": {}, "early": []}
        fresh = type(driver.__name__, (driver,), state)
        fsspec.register_implementation("fake", fresh, clobber=True)
        monkeypatch.setattr(fsspec, "available_protocols", lambda: ["fake"])
        return Store("fake://bucket"), fresh

    monkeypatch.setattr(store, "_COPY_PAUSE", 0)
    return make


@pytest.mark.parametrize("driver", [LikeGcsfs, LikeAdlfs])
def test_a_listing_keeps_to_its_depth(fake_store, driver):
    bucket, _ = fake_store(driver)
    for key in ("top", "a/middle", "a/b/deep"):
        bucket.write(key, b"x")
    assert list(bucket.listing(1)) == ["top"] and len(bucket.listing()) == 3


def test_the_403_of_gcsfs_is_a_matter_of_credentials(fake_store):
    with pytest.raises(DeniedError, match="Check the credentials"):
        fake_store(LikeGcsfs)[0].read("file")


def test_a_version_is_not_whole_before_azure_has_copied_it(fake_store, tmp_path):
    bucket, driver = fake_store(LikeAdlfs)
    write_model(tmp_path)
    versions.publish(bucket, tmp_path, "1")
    assert driver.pending and not driver.early
    sizes = {key: file.size for key, file in bucket.listing().items()}
    assert sizes == {f"1/{name}": len(content) for name, content in MODEL.items()}


def test_a_copy_that_never_ends_leaves_no_version(fake_store, tmp_path, monkeypatch):
    bucket, _ = fake_store(LikeAdlfs)
    monkeypatch.setattr(store, "_COPY_SECONDS", -1)
    write_model(tmp_path)
    with pytest.raises(StoreError, match="has not finished its copy"):
        versions.publish(bucket, tmp_path, "1")
    assert not bucket.listing()
