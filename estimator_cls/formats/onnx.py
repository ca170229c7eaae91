"""ONNX, which ONNX Runtime runs. `onnx_conversion.py` has the long work of converting."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from estimator_cls.formats.record import (
    FAST_INT8,
    INPUT,
    WEIGHTS_ONLY,
    Calibration,
    FileFormat,
    Runner,
)

if TYPE_CHECKING:
    from estimator_cls.formats.frozen_graph import FrozenGraph

__all__ = ["Onnx"]


class Onnx(FileFormat):
    """Keeps its texts as the model's metadata properties."""

    name = "onnx"
    title = "ONNX"
    suffix = ".onnx"
    quantizations = ("float16", "dynamic", "int8", WEIGHTS_ONLY, FAST_INT8)
    int8_falls_back = True
    runtime = "ONNX Runtime"
    runtime_packages = ("onnx", "onnxruntime")
    converter_packages = ("tf2onnx",)

    def convert(self, graph: FrozenGraph, quantize: str | None, calibration: Calibration) -> bytes:
        from estimator_cls.formats.onnx_conversion import to_onnx

        return to_onnx(graph, quantize, calibration)

    def largest_weight(self, quantize: str) -> int:
        # On x86 CPUs that lack VNNI, the runtime's sums overflow unless weights keep to 7 bits.
        return 64 if quantize == "int8" else 127

    def with_texts(self, content: bytes, texts: Mapping[str, str]) -> bytes:
        import onnx

        model = onnx.load_from_string(content)
        onnx.helper.set_model_props(model, dict(texts))
        return bytes(model.SerializeToString())

    def read_text(self, path: Path, name: str) -> str | None:
        import onnx
        from google.protobuf.message import DecodeError

        try:
            properties = onnx.load_from_string(path.read_bytes()).metadata_props
        except DecodeError:
            return None
        return next((str(entry.value) for entry in properties if entry.key == name), None)

    def load(self, content: bytes, threads: int) -> Runner:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = threads
        # Or its idle threads would go on spinning while TensorFlow decodes the next images.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        return lambda pixels: dict(zip(names, session.run(names, {INPUT: pixels}), strict=True))
