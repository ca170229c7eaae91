"""What a TFLite or ONNX file says of itself, and where in the file it says it."""

import importlib.util
import io
import zipfile
import zlib
from pathlib import Path

from pydantic import Field

from estimator_cls.errors import InputError
from estimator_cls.runs.manifest import Manifest, labels_text, parse_manifest

__all__ = [
    "FORMATS",
    "INPUT",
    "OUTPUT",
    "Description",
    "described",
    "format_of",
    "read_description",
    "require_packages",
]

FORMATS = ("tflite", "onnx")
INPUT, OUTPUT = "image", "probabilities"
_MANIFEST, _LABELS = "manifest.json", "labels.txt"
_TO_RUN = {"tflite": ("ai_edge_litert",), "onnx": ("onnx", "onnxruntime")}
_TO_WRITE = {"tflite": (), "onnx": ("tf2onnx",)}


class Description(Manifest):
    """The manifest of the SavedModel that it came from, with the file's own `metrics`."""

    labels: list[str] = Field(min_length=1)
    quantize: str | None = None
    # What the file answered to the made-up pattern when it was written.
    pattern_answer: list[float] = Field(default_factory=list)
    pattern_novelty: float | None = None
    # The content hashes of its training images, with spaces between. None if they are too many.
    trained_on: str | None = None
    validated_on: str = ""


def require_packages(file_format: str, *, writing: bool = False) -> None:
    """Raise `InputError` if a package that reads the format, or writes it, is missing."""
    for package in (*_TO_RUN[file_format], *(_TO_WRITE[file_format] if writing else ())):
        if importlib.util.find_spec(package) is None:
            raise InputError(
                f"A .{file_format} file needs {package}. Install the "
                "edge extra: pip install 'estimator-cls[edge]'."
            )


def format_of(path: Path) -> str:
    """The format that a file's ending stands for."""
    return path.suffix.lower().removeprefix(".")


def described(model: bytes, file_format: str, description: Description) -> bytes:
    """Put a description inside a model's file, in place of any that it has."""
    texts = {
        _LABELS: labels_text(description.labels),
        _MANIFEST: description.model_dump_json(indent=2) + "\n",
    }
    if file_format == "onnx":
        import onnx

        proto = onnx.load_from_string(model)
        onnx.helper.set_model_props(proto, texts)
        return bytes(proto.SerializeToString())
    # TFLite's own convention for a model's side files: a zip archive after the flatbuffer.
    if zipfile.is_zipfile(io.BytesIO(model)):
        with zipfile.ZipFile(io.BytesIO(model)) as archive:
            model = model[: archive.infolist()[0].header_offset]
    buffer = io.BytesIO(model)
    with zipfile.ZipFile(buffer, "a") as archive:
        for name, text in texts.items():
            archive.writestr(zipfile.ZipInfo(name), text)
    return buffer.getvalue()


def read_description(path: Path) -> Description:
    """Read what a TFLite or ONNX file says of itself."""
    require_packages(format_of(path))
    text = _onnx_manifest(path) if format_of(path) == "onnx" else _tflite_manifest(path)
    if text is None:
        raise InputError(
            f"{path} is damaged, or carries no labels and resize rule. Write it with "
            "`estimator-cls export`."
        )
    return parse_manifest(text, path, Description)


def _tflite_manifest(path: Path) -> str | None:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.read(_MANIFEST).decode()
    except (zipfile.BadZipFile, zlib.error, KeyError, ValueError):
        return None


def _onnx_manifest(path: Path) -> str | None:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        properties = onnx.load_from_string(path.read_bytes()).metadata_props
    except DecodeError:
        return None
    return next((str(entry.value) for entry in properties if entry.key == _MANIFEST), None)
