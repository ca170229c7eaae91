import logging
import os
import shutil
import tempfile

import numpy as np
import pytest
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
def image_folder(tmp_path_factory):
    """Noisy squares in three colours: 36 to train on, 9 to validate and 9 to test."""
    root = tmp_path_factory.mktemp("data") / "colours"
    random = np.random.default_rng(0)
    for split, count in {"train": 12, "val": 3, "test": 3}.items():
        for name, colour in COLOURS.items():
            (root / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = (colour + random.normal(0, 30, (24, 32, 3))).clip(0, 255).astype("uint8")
                suffix = "jpg" if number % 2 else "png"
                Image.fromarray(pixels).save(root / split / name / f"{number}.{suffix}")
    return root


@pytest.fixture(scope="session")
def trained_run(image_folder, tmp_path_factory):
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
    folder = tmp_path_factory.mktemp("runs") / "colours"
    return api.train(image_folder, folder, config=Config(), settings=settings).model_dir


@pytest.fixture(scope="session")
def tiny_dinov2(tmp_path_factory):
    """The default architecture with three narrow blocks, in the hub's layout, on disk."""
    from tests.tiny_dinov2 import write_tiny_dinov2

    return str(write_tiny_dinov2(tmp_path_factory.mktemp("tiny_dinov2")))


@pytest.fixture(scope="session")
def chromium():
    names = ("chromium", "chromium-browser", "google-chrome")
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Run .ci/install-browser.")
    return path
