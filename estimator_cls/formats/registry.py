"""The list of formats, and the ways to look one up."""

from pathlib import Path

from estimator_cls.errors import InputError, did_you_mean
from estimator_cls.formats.onnx import Onnx
from estimator_cls.formats.record import FileFormat, Format
from estimator_cls.formats.saved_model import SavedModel
from estimator_cls.formats.tflite import TFLite

__all__ = [
    "DEFAULT_FILE_FORMAT",
    "FILE_FORMATS",
    "SAVED_MODEL",
    "check_quantization",
    "file_format_of",
    "format_named",
    "suffixes",
]

# By name. A new format needs only its place here.
FILE_FORMATS: dict[str, FileFormat] = {record.name: record for record in (TFLite(), Onnx())}
SAVED_MODEL = SavedModel()
# What `shrink` writes if it is given no output, and what a quantisation-aware run ends with.
DEFAULT_FILE_FORMAT = FILE_FORMATS[TFLite.name]


def format_named(name: str) -> Format:
    """Look up the format that `--format` names, or raise `InputError`."""
    formats: dict[str, Format] = {SAVED_MODEL.name: SAVED_MODEL, **FILE_FORMATS}
    if name not in formats:
        hint = did_you_mean(name, formats)
        raise InputError(f"There is no format {name!r}.{hint} Use one of {', '.join(formats)}.")
    return formats[name]


def file_format_of(path: Path) -> FileFormat | None:
    """Return the format that a file's ending stands for, or None if it stands for none."""
    name = path.name.lower()
    return next((record for record in FILE_FORMATS.values() if name.endswith(record.suffix)), None)


def suffixes() -> str:
    """List the files' endings for a message, with "or" between them."""
    return " or ".join(record.suffix for record in FILE_FORMATS.values())


def check_quantization(chosen: Format, quantize: str | None) -> None:
    """Raise `InputError` if a format does not have a quantisation, and name those that do."""
    if quantize and quantize not in chosen.quantizations:
        able = [name for name, record in FILE_FORMATS.items() if quantize in record.quantizations]
        raise InputError(
            f"A {chosen.title} model is not quantised to {quantize}. "
            f"Use {' or '.join(f'--format {name}' for name in able)}."
        )
