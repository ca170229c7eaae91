"""Predictors for exported models, each in the runtime that serves it."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from estimator_cls.config.data import DataConfig
from estimator_cls.data.images.pictures import pattern
from estimator_cls.data.scan import worker_count
from estimator_cls.errors import InputError
from estimator_cls.estimator.receiver import DEFAULT_SIGNATURE
from estimator_cls.predictors.comparison import latency_ms
from estimator_cls.predictors.interface import INSPECTED, Answers, Predictor
from estimator_cls.predictors.status import ServingError, StatusCode
from estimator_cls.runs.edge_files import INPUT, OUTPUT, Description, format_of, read_description
from estimator_cls.runs.manifest import Manifest, read_labels, read_manifest
from estimator_cls.support.terminal import muted

if TYPE_CHECKING:
    from estimator_cls.predictors.graph_model import GraphModel

__all__ = ["RUNTIME_NAMES", "EdgePredictor", "SavedModelPredictor"]

RUNTIME_NAMES = {"tflite": "LiteRT", "onnx": "ONNX Runtime"}
Runner = Callable[[np.ndarray], Answers]


class SavedModelPredictor(Predictor):
    """Runs a loaded export in graph mode, as the server does. `extras` are keys of `INSPECTED`."""

    def __init__(self, model: "GraphModel", manifest: Manifest, extras: Sequence[str] = ()) -> None:
        super().__init__(str(model.path), read_labels(model.path), manifest.info, manifest.step)
        self.model = model
        self._extras = {name: INSPECTED[name] for name in extras}
        renamed = self.info.get("output_names", {})
        self._outputs = {name: renamed.get(name, name) for name in self.output_names}
        if "predicted" not in model.signature(DEFAULT_SIGNATURE).outputs:
            self._outputs.pop("predicted", None)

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
    """Runs a TFLite or ONNX model in its own runtime, behind the one preprocessing function."""

    def __init__(
        self, source: str, model: bytes, file_format: str, description: Description
    ) -> None:
        super().__init__(source, description.labels, description.info, description.step)
        self.answer_pixels = _load_runner(model, file_format)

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
            return cls(str(path), path.read_bytes(), format_of(path), read_description(path))
        except ServingError as error:
            raise InputError(f"{path}: {error} Copy or export the file again.") from error

    def _answer(self, files: Sequence[bytes]) -> Answers:
        return self.decide(self.pixels(files))

    def decide(self, pixels: np.ndarray) -> Answers:
        """Answer images that have the model's size, with any decision that the file leaves out."""
        answers = self.answer_pixels(pixels)
        if self.rule.multi_label and "predicted" not in answers:
            answers["predicted"] = self.rule.predicted(answers["probabilities"])
        return answers


def _one_image(predictor: Predictor) -> np.ndarray:
    return pattern(predictor.spec.height, predictor.spec.width)[None].astype(np.float32)


def _load_runner(model: bytes, file_format: str) -> Runner:
    """A failure, of the load or of a call, is a `ServingError`."""
    name = RUNTIME_NAMES[file_format]
    try:
        run = (_litert if file_format == "tflite" else _onnx_runtime)(model)
    except Exception as error:  # ONNX Runtime's errors have no narrower base class.
        raise ServingError(StatusCode.DATA_LOSS, f"{name} cannot load it: {error}") from error

    # A LiteRT interpreter has one set of tensors, and either runtime uses every core.
    lock = threading.Lock()

    def guarded(pixels: np.ndarray) -> Answers:
        try:
            # One at a time, as on a device. Dynamic quantisation in ONNX takes its ranges from the
            # whole batch, so an image's answer would otherwise depend on its neighbours.
            with lock:
                rows = [run(image[None]) for image in np.asarray(pixels, np.float32)]
            return {output: np.concatenate([row[output] for row in rows]) for output in rows[0]}
        except Exception as error:
            raise ServingError(StatusCode.INTERNAL, f"{name} cannot run it: {error}") from error

    return guarded


def _litert(model: bytes) -> Runner:
    from ai_edge_litert.interpreter import Interpreter

    with muted():  # It announces its kernels, whatever the log level.
        interpreter = Interpreter(model_content=model, num_threads=worker_count(DataConfig()))
        interpreter.allocate_tensors()
    (image,) = interpreter.get_input_details()
    outputs = interpreter.get_signature_runner().get_output_details()

    def run(pixels: np.ndarray) -> Answers:
        interpreter.set_tensor(image["index"], pixels)
        interpreter.invoke()
        return {name: interpreter.get_tensor(own["index"]) for name, own in outputs.items()}

    return run


def _onnx_runtime(model: bytes) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = worker_count(DataConfig())
    # Or its idle threads would go on spinning while TensorFlow decodes the next images.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda pixels: dict(zip(names, session.run(names, {INPUT: pixels}), strict=True))
