import itertools
import logging

import pytest

from estimator_cls.config import DataConfig
from estimator_cls.data import load_data, load_training_data
from estimator_cls.data.readers.reading import UnclearDataError
from tests.data.kinds import encode, picture
from tests.data.views import load_chosen


@pytest.fixture
def root(tmp_path):
    """Its name would trip up code that takes a path for a glob pattern."""
    folder = tmp_path / "photos [1]"
    folder.mkdir()
    return folder


@pytest.fixture
def put(root):
    """Write files below `root`: each a different small PNG, unless `content` is given."""
    seeds = itertools.count()

    def write(*names, content=None):
        for name in names:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            raw = encode(picture(next(seeds))) if content is None else content
            (root / name).write_bytes(raw.encode() if isinstance(raw, str) else raw)
        return root / names[0]

    return write


@pytest.fixture
def load(root, tmp_path):
    def read(path=root, keep_unlabelled=False, **settings):
        config = DataConfig(path=path, **settings)
        return load_data(config, cache_dir=tmp_path / "cache", keep_unlabelled=keep_unlabelled)

    return read


@pytest.fixture
def choices(root, tmp_path):
    """Expect a stop. Follow each printed choice, and give the indexes by their class names."""

    def follow_each(path=root, **settings):
        config = DataConfig(path=path, **settings)
        with pytest.raises(UnclearDataError) as caught:
            load_data(config, cache_dir=tmp_path / "cache")
        indexes = {}
        for choice in caught.value.choices:
            index = load_chosen(config, choice, tmp_path / "cache")
            assert choice.lines[1].startswith(f"{len(index.select('all')):,} image")
            indexes.setdefault(index.class_names, index)
        return indexes

    return follow_each


@pytest.fixture
def load_training(root, tmp_path):
    def read(path=root, seed=0, **settings):
        config = DataConfig(path=path, **settings)
        return load_training_data(config, seed=seed, cache_dir=tmp_path / "cache")

    return read


@pytest.fixture
def log(caplog, monkeypatch):
    """`caplog`, even after a command has taken the package's logger for itself."""
    monkeypatch.setattr(logging.getLogger("estimator_cls"), "propagate", True)
    caplog.set_level(logging.INFO, "estimator_cls")
    return caplog
