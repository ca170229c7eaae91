"""TFLite: a flatbuffer for phones and small devices, which LiteRT runs."""

from __future__ import annotations

import io
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from estimator_cls.formats.record import WEIGHTS_ONLY, Calibration, FileFormat, Runner
from estimator_cls.support.terminal import muted

if TYPE_CHECKING:
    import numpy as np

    from estimator_cls.formats.frozen_graph import FrozenGraph

__all__ = ["TFLite"]

# A file has these as float32, because MediaPipe refuses one whose outputs differ in type.
_TRUE_TYPES = {"class_ids": "int64", "predicted": "bool", "unknown": "bool"}


class TFLite(FileFormat):
    """Keeps its texts in a zip archive after the flatbuffer, which is TFLite's own convention."""

    name = "tflite"
    title = "TFLite"
    suffix = ".tflite"
    quantizations = ("float16", "dynamic", "int8", WEIGHTS_ONLY)
    runtime = "LiteRT"
    runtime_packages = ("ai_edge_litert",)
    takes_learnt_ranges = True

    def convert(self, graph: FrozenGraph, quantize: str | None, calibration: Calibration) -> bytes:
        import tensorflow as tf

        from estimator_cls.compat.tflite import convert_with_float_head, finished, with_int8_kernels
        from estimator_cls.formats.tflite_metadata import METADATA_NAME, classifier_metadata

        # With an owner for the function, the file gets a signature that names its input and output.
        converter = tf.lite.TFLiteConverter.from_concrete_functions([graph.function()], tf.Module())
        if quantize:
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
        if quantize in ("float16", WEIGHTS_ONLY):
            converter.target_spec.supported_types = [tf.float16]
        if quantize == "int8" and not graph.has_ranges:
            converter.representative_dataset = lambda: ([batch] for batch in calibration())
            content = convert_with_float_head(converter)
        else:
            content = converter.convert()
        if quantize == WEIGHTS_ONLY:
            content = with_int8_kernels(content)
        return finished(content, graph.outputs, METADATA_NAME, classifier_metadata(graph.outputs))

    def with_texts(self, content: bytes, texts: Mapping[str, str]) -> bytes:
        if zipfile.is_zipfile(io.BytesIO(content)):
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                content = content[: archive.infolist()[0].header_offset]
        buffer = io.BytesIO(content)
        with zipfile.ZipFile(buffer, "a") as archive:
            for name, text in texts.items():
                archive.writestr(zipfile.ZipInfo(name), text)
        return buffer.getvalue()

    def read_text(self, path: Path, name: str) -> str | None:
        try:
            with zipfile.ZipFile(path) as archive:
                return archive.read(name).decode()
        except (zipfile.BadZipFile, zlib.error, KeyError, ValueError):
            return None

    def load(self, content: bytes, threads: int) -> Runner:
        from ai_edge_litert.interpreter import Interpreter

        with muted():  # It announces its kernels, whatever the log level.
            interpreter = Interpreter(model_content=content, num_threads=threads)
            interpreter.allocate_tensors()
        (image,) = interpreter.get_input_details()
        outputs = interpreter.get_signature_runner().get_output_details()
        indices = {name: details["index"] for name, details in outputs.items()}

        def run(pixels: np.ndarray) -> dict[str, np.ndarray]:
            interpreter.set_tensor(image["index"], pixels)
            interpreter.invoke()
            return {
                name: interpreter.get_tensor(index).astype(_TRUE_TYPES.get(name, "float32"))
                for name, index in indices.items()
            }

        return run
