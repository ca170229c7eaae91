"""LiteRT and ONNX Runtime, each as a function from pixels to probabilities."""

from collections.abc import Callable

import numpy as np

from estimator_cls.config.data import DataConfig
from estimator_cls.data.scan import worker_count
from estimator_cls.predictors.status import ServingError, StatusCode
from estimator_cls.runs.edge_files import INPUT, OUTPUT
from estimator_cls.terminal import muted

__all__ = ["RUNTIME_NAMES", "Runner", "load_runner"]

RUNTIME_NAMES = {"tflite": "LiteRT", "onnx": "ONNX Runtime"}
Runner = Callable[[np.ndarray], np.ndarray]


def load_runner(model: bytes, file_format: str) -> Runner:
    """A failure, of the load or of a call, is a `ServingError`."""
    name = RUNTIME_NAMES[file_format]
    try:
        run = (_litert if file_format == "tflite" else _onnx_runtime)(model)
    except Exception as error:  # ONNX Runtime's errors have no narrower base class.
        raise ServingError(StatusCode.DATA_LOSS, f"{name} cannot load it: {error}") from error

    def guarded(pixels: np.ndarray) -> np.ndarray:
        try:
            # One at a time, as on a device. Dynamic quantisation in ONNX takes its ranges from the
            # whole batch, so an image's answer would otherwise depend on its neighbours.
            return np.concatenate([run(image[None]) for image in np.asarray(pixels, np.float32)])
        except Exception as error:
            raise ServingError(StatusCode.INTERNAL, f"{name} cannot run it: {error}") from error

    return guarded


def _litert(model: bytes) -> Runner:
    from ai_edge_litert.interpreter import Interpreter

    with muted():  # It announces its kernels, whatever the log level.
        interpreter = Interpreter(model_content=model, num_threads=worker_count(DataConfig()))
        interpreter.allocate_tensors()
    (image,), (answer,) = interpreter.get_input_details(), interpreter.get_output_details()

    def run(pixels: np.ndarray) -> np.ndarray:
        interpreter.set_tensor(image["index"], pixels)
        interpreter.invoke()
        return np.asarray(interpreter.get_tensor(answer["index"]))

    return run


def _onnx_runtime(model: bytes) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = worker_count(DataConfig())
    # Its idle threads would spin while TensorFlow decodes the next images.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return lambda pixels: np.asarray(session.run([OUTPUT], {INPUT: pixels})[0])
