"""Predictors for exported models, each in the runtime that serves it."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from estimator_cls.errors import InputError
from estimator_cls.estimator.receiver import DEFAULT_SIGNATURE
from estimator_cls.predictors.edge_runtimes import load_runner
from estimator_cls.predictors.interface import INSPECTED, Answers, Predictor
from estimator_cls.predictors.status import ServingError
from estimator_cls.runs.edge_files import Description, format_of, read_description
from estimator_cls.runs.manifest import Manifest, read_labels, read_manifest

if TYPE_CHECKING:
    from estimator_cls.predictors.graph_model import GraphModel

__all__ = ["EdgePredictor", "SavedModelPredictor"]


class SavedModelPredictor(Predictor):
    """Runs a loaded export in graph mode, as the server does. `extras` are keys of `INSPECTED`."""

    def __init__(self, model: "GraphModel", manifest: Manifest, extras: Sequence[str] = ()) -> None:
        super().__init__(str(model.path), read_labels(model.path), manifest.info, manifest.step)
        self.model = model
        self._extras = {name: INSPECTED[name] for name in extras}
        renamed = self.info.get("output_names", {})
        self._outputs = {"probabilities": renamed.get("probabilities", "probabilities")}
        if self.rule.multi_label and "predicted" in model.signature(DEFAULT_SIGNATURE).outputs:
            self._outputs["predicted"] = "predicted"

    @classmethod
    def open(cls, export: Path, extras: Sequence[str] = ()) -> Self:
        """Load a version that `train` or `export` wrote."""
        from estimator_cls.predictors.graph_model import GraphModel

        if "input_name" not in (manifest := read_manifest(export)).info:
            raise InputError(f"{export} is not an image classifier. Give one that train wrote.")
        try:
            return cls(GraphModel(export), manifest, extras)
        except ServingError as error:
            raise InputError(
                f"{export} does not load: {error}. `estimator-cls validate` says what to do."
            ) from error

    def _answer(self, files: Sequence[bytes]) -> Answers:
        answers: Answers = {}
        for signature, names in ((DEFAULT_SIGNATURE, self._outputs), ("inspect", self._extras)):
            if names:
                batch = dict.fromkeys(self.model.signature(signature).inputs, np.array(files, "O"))
                given = self.model.run(signature, batch, list(names.values()))
                answers |= {ours: given[theirs] for ours, theirs in names.items()}
        return answers

    def close(self) -> None:
        """Close the session."""
        self.model.close()


class EdgePredictor(Predictor):
    """Runs a TFLite or ONNX model in its own runtime, behind the one preprocessing function."""

    def __init__(
        self, source: str, model: bytes, file_format: str, description: Description
    ) -> None:
        super().__init__(source, description.labels, description.info, description.step)
        self.run_pixels = load_runner(model, file_format)

    @classmethod
    def open(cls, path: Path) -> Self:
        """Load a file that `export` wrote."""
        try:
            return cls(str(path), path.read_bytes(), format_of(path), read_description(path))
        except ServingError as error:
            raise InputError(f"{path}: {error} Copy or export the file again.") from error

    def _answer(self, files: Sequence[bytes]) -> Answers:
        answers = {"probabilities": self.run_pixels(self.pixels(files))}
        if self.rule.multi_label:
            answers["predicted"] = self.rule.predicted(answers["probabilities"])
        return answers
