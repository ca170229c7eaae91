import gc
import logging
import os
import shutil
import tempfile

import numpy as np
import pytest
from filelock import FileLock
from PIL import Image

from estimator_cls.config import SessionConfig
from estimator_cls.estimator.devices.startup import start_tensorflow

# Before any test module imports TensorFlow. The second device is for the mirrored tests.
start_tensorflow(SessionConfig(gpu="none", logical_cpus=2))
_cache = tempfile.TemporaryDirectory(prefix="estimator-cls-tests-")
os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
os.environ["XDG_CACHE_HOME"] = _cache.name

# Fixtures that several folders of tests share.
pytest_plugins = ["tests.toy", "tests.classifiers", "tests.analysis.flawed", "tests.storage.s3"]

COLOURS = {"blue": (40, 60, 210), "green": (50, 200, 70), "red": (215, 45, 40)}


def pytest_collection_finish():
    # A traced graph is some 100,000 objects, which the collector would scan again and again.
    gc.set_threshold(100_000)
    gc.freeze()


def pytest_runtest_logfinish():
    """Free what a test has left, and keep what survives it out of later scans."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _forget_commands():
    """A command fills the process-wide config and takes over the logger."""
    from estimator_cls.config import Config

    yield
    Config().make_default()
    logger = logging.getLogger("estimator_cls")
    logger.handlers.clear()
    logger.propagate = True


@pytest.fixture(scope="session")
def built_once(tmp_path_factory):
    """Give `built_once(name, build)`, which returns a folder that all xdist workers share.

    The first caller of a name runs `build(folder)` on the new, empty folder, and the others wait.
    Tests must not change the folder. Each worker has a cache of its own, which `build` may not
    have filled.
    """
    base = tmp_path_factory.getbasetemp()
    shared = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "built"
    shared.mkdir(exist_ok=True)

    def folder_of(name, build):
        # Built in place, not renamed, because runs record absolute paths.
        folder, finished = shared / name, shared / f"{name}.finished"
        with FileLock(shared / f"{name}.lock"):
            if not finished.exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                build(folder)
                finished.touch()
        return folder

    return folder_of


@pytest.fixture(scope="session")
def image_folder(built_once):
    """Noisy squares in three colours: 36 to train on, 9 to validate and 9 to test."""

    def write_images(folder):
        random = np.random.default_rng(0)
        for split, count in {"train": 12, "val": 3, "test": 3}.items():
            for name, colour in COLOURS.items():
                class_folder = folder / "colours" / split / name
                class_folder.mkdir(parents=True)
                for number in range(count):
                    pixels = (colour + random.normal(0, 30, (24, 32, 3))).clip(0, 255)
                    suffix = "jpg" if number % 2 else "png"
                    image = Image.fromarray(pixels.astype("uint8"))
                    image.save(class_folder / f"{number}.{suffix}")

    return built_once("image_folder", write_images) / "colours"


@pytest.fixture(scope="session")
def trained_run(image_folder, built_once):
    """A finished run on `image_folder`. Tests must not change it."""
    from estimator_cls import api
    from estimator_cls.config import Config

    settings = {
        "model.network": "small_cnn",
        "model.image_size": 16,
        "train.batch_size": 12,
        "train.max_steps": 60,
        "train.eval_every_steps": 30,
    }

    def train(folder):
        api.train(image_folder, folder / "colours", config=Config(), settings=settings)

    return built_once("trained_run", train) / "colours"


@pytest.fixture(scope="session")
def tiny_dinov2(built_once):
    """The default architecture with three narrow blocks, in the hub's layout, on disk."""
    from tests.tiny_dinov2 import write_tiny_dinov2

    return str(built_once("tiny_dinov2", write_tiny_dinov2))


@pytest.fixture(scope="session")
def chromium():
    names = ("chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Run .ci/install-browser.")
    return path


@pytest.fixture
def page(chromium):
    from playwright.sync_api import expect, sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_context(viewport={"width": 320, "height": 640}).new_page()
        page.faults, page.asked = [], []
        page.on("dialog", lambda dialog: page.faults.append(dialog.dismiss() or dialog.message))
        page.on("pageerror", page.faults.append)
        page.on("request", lambda request: page.asked.append(request.url))
        expect.set_options(timeout=60_000)
        yield page
        browser.close()
    assert page.faults == []
