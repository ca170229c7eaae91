import contextlib
import shutil

import pytest

from estimator_cls import api
from estimator_cls.config import Config


@pytest.fixture
def heap(image_folder, tmp_path):
    """The 54 coloured squares in one folder, without labels. Each name begins with its colour."""
    (folder := tmp_path / "heap").mkdir()
    for file in image_folder.glob("*/*/*"):
        shutil.copy(file, folder / "-".join([file.parent.name, file.parts[-3], file.name]))
    return folder


@pytest.fixture
def table(tmp_path):
    return tmp_path / "labels.csv"


@pytest.fixture
def review(tiny_dinov2, table):
    """Starts a review that writes to `table`."""
    with contextlib.ExitStack() as stack:

        def start(data=None, **options):
            options |= {"port": 0, "config": Config(), "settings": {"model.network": tiny_dinov2}}
            return stack.enter_context(api.review(data, table, **options))

        yield start
