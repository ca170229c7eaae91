"""Runs and converted files that several modules of tests read. Each is built once."""

import contextlib
import functools
import io
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from estimator_cls import api, export
from estimator_cls.config import Config
from estimator_cls.conversion import converter
from estimator_cls.runs.manifest import read_manifest


class Exported(NamedTuple):
    path: Path
    printed: str


@pytest.fixture(scope="module")
def frozen_once():
    """Freeze each export once for a module's tests. No conversion changes a frozen graph."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(converter, "_freeze_export", functools.cache(converter._freeze_export))
        yield


@pytest.fixture(scope="session")
def converted(trained_run, built_once):
    """Give `converted(kind, quantize)`: what the `export` command makes of `trained_run`."""

    def file_of(kind, quantize=None):
        def convert(folder):
            flags = [f"--model_dir={trained_run}", f"--output={folder}/m.{kind}"]
            flags += [f"--quantize={quantize}"] if quantize else []
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                assert export.main(flags) == 0
            (folder / "printed.txt").write_text(printed.getvalue())

        folder = built_once(f"converted-{kind}-{quantize}", convert)
        return Exported(folder / f"m.{kind}", (folder / "printed.txt").read_text())

    return file_of


@pytest.fixture(scope="session")
def default_run(tiny_dinov2, image_folder, built_once):
    """The default recipe, with its solved head. The folder of its first weights is then gone."""

    def train(folder):
        weights = shutil.copytree(tiny_dinov2, folder / "weights")
        # Any setting of `train` may turn the measured recipe off.
        settings = {"model.weights": weights, "model.image_size": 28}
        result = api.train(image_folder, folder / "run", config=Config(), settings=settings)
        shutil.rmtree(weights)
        info = read_manifest(result.best_export).info
        assert info["network"] == "dinov2_small"
        assert info["learnt_validation"], "Only a solved head learns from those images."
        assert result.summary["test"]["accuracy"] == 1

    return built_once("default_run", train) / "run"
