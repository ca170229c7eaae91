"""Predictors for exported models, each in the runtime that serves it."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from estimator_cls.config.data import DataConfig
from estimator_cls.data.images.pictures import pattern
from estimator_cls.data.scan import worker_count
from estimator_cls.errors import InputError
from estimator_cls.estimator.receiver import DEFAULT_SIGNATURE
from estimator_cls.formats.record import INPUT, OUTPUT, FileFormat
from estimator_cls.predictors.comparison import latency_ms
from estimator_cls.predictors.interface import INSPECTED, Answers, Predictor
from estimator_cls.predictors.status import ServingError, StatusCode
from estimator_cls.runs.edge_files import Description, format_of_file, read_description
from estimator_cls.runs.manifest import Manifest, read_labels, read_manifest

if TYPE_CHECKING:
    from estimator_cls.predictors.graph_model import GraphModel

__all__ = ["EdgePredictor", "SavedModelPredictor"]


class SavedModelPredictor(Predictor):
    """Runs a loaded export in graph mode, as the server does. `extras` are keys of `INSPECTED`."""

    def __init__(self, model: "GraphModel", manifest: Manifest, extras: Sequence[str] = ()) -> None:
        super().__init__(str(model.path), read_labels(model.path), manifest.info, manifest.step)
        self.model = model
        # A model with a peak takes large photos, and already answers two at once.
        self.gains_from_threads = not self.has_peak
        # What is asked of each signature: its name for each of ours.
        self._inspected = {name: INSPECTED[name] for name in extras}
        renamed = self.info.get("output_names", {})
        self._outputs = {name: renamed.get(name, name) for name in self.output_names}
        if "predicted" not in model.signature(DEFAULT_SIGNATURE).outputs:
            self._outputs.pop("predicted", None)
        # `inspect` gives the usual answers too, which saves a second pass. Older exports' does not.
        if extras and self._outputs.keys() <= model.signature("inspect").outputs.keys():
            self._inspected |= {name: name for name in self._outputs}
            self._outputs = {}

    @classmethod
    def open(cls, export: Path, extras: Sequence[str] = ()) -> Self:
        """Load a version that `train` or `export` wrote."""
        from estimator_cls.predictors.graph_model import GraphModel

        manifest = read_manifest(export)
        if "input_name" not in manifest.info:
            raise InputError(f"{export} is not an image classifier. Give one that train wrote.")
        try:
            return cls(GraphModel(export), manifest, extras)
        except ServingError as error:
            raise InputError(
                f"{export} does not load: {error}. `estimator-cls validate` says what to do."
            ) from error

    def _answer(self, files: Sequence[bytes]) -> Answers:
        answers: Answers = {}
        for signature, names in ((DEFAULT_SIGNATURE, self._outputs), ("inspect", self._inspected)):
            if names:
                batch = dict.fromkeys(self.model.signature(signature).inputs, np.array(files, "O"))
                # All of the default's outputs are cheap, and each other set is compiled anew.
                wanted = [] if signature == DEFAULT_SIGNATURE else list(names.values())
                given = self.model.run(signature, batch, wanted)
                answers |= {ours: given[theirs] for ours, theirs in names.items()}
        return answers

    def latency_ms(self) -> float:
        """Time one image that has the model's size already."""
        image = _one_image(self)
        return latency_ms(lambda: self.model.run("pixels", {INPUT: image}, [OUTPUT]))

    def inspect(self, files: Sequence[bytes]) -> Answers:
        """Compute just the `logits` and the `embedding`."""
        batch = dict.fromkeys(self.model.signature("inspect").inputs, np.array(files, "O"))
        return self.model.run("inspect", batch, list(INSPECTED.values()))

    def close(self) -> None:
        """Close the session."""
        self.model.close()


class EdgePredictor(Predictor):
    """Runs a converted file in its format's runtime, behind the one preprocessing function.

    A failure, of the load or of a call, is a `ServingError`.
    """

    def __init__(
        self, source: str, content: bytes, file_format: FileFormat, description: Description
    ) -> None:
        super().__init__(source, description.labels, description.info, description.step)
        self.description, self._runtime = description, file_format.runtime
        # A runtime may have only one set of tensors, and each call uses every core.
        self._lock = threading.Lock()
        try:
            self._run = file_format.load(content, worker_count(DataConfig()))
        except Exception as error:  # Runtimes' errors have no narrower base class.
            message = f"{self._runtime} cannot load it: {error}"
            raise ServingError(StatusCode.DATA_LOSS, message) from error

    def answer_pixels(self, pixels: np.ndarray) -> Answers:
        """Compute the file's outputs, for images that have the model's size already."""
        try:
            # One at a time, as on a device. Dynamic quantisation may take its ranges from the whole
            # batch, so an image's answer would otherwise depend on its neighbours.
            with self._lock:
                rows = [self._run(image[None]) for image in np.asarray(pixels, np.float32)]
            return {output: np.concatenate([row[output] for row in rows]) for output in rows[0]}
        except Exception as error:
            message = f"{self._runtime} cannot run it: {error}"
            raise ServingError(StatusCode.INTERNAL, message) from error

    def run_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Compute just the probabilities, for images that have the model's size already."""
        return self.answer_pixels(pixels)[OUTPUT]

    def latency_ms(self) -> float:
        """Time one image that has the model's size already."""
        image = _one_image(self)
        return latency_ms(lambda: self.run_pixels(image))

    @classmethod
    def open(cls, path: Path) -> Self:
        """Load a file that `export` wrote."""
        try:
            return cls(str(path), path.read_bytes(), format_of_file(path), read_description(path))
        except ServingError as error:
            raise InputError(f"{path}: {error} Copy or export the file again.") from error

    def _answer(self, files: Sequence[bytes]) -> Answers:
        return self.through_pixels(files, self.decide)

    def decide(self, pixels: np.ndarray) -> Answers:
        """Answer images that have the model's size, with the decisions that a SavedModel gives.

        A file of format 1 has those only if its model has a target.
        """
        answers = self.answer_pixels(pixels)
        predicted = answers.pop("predicted", self.rule.predicted(answers[OUTPUT]))
        answers.setdefault("class_ids", self.rule.class_ids(answers[OUTPUT]))
        return answers | ({"predicted": predicted} if self.rule.task.multi_label else {})


def _one_image(predictor: Predictor) -> np.ndarray:
    return pattern(predictor.spec.height, predictor.spec.width)[None].astype(np.float32)
