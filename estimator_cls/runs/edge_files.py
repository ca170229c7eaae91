"""What a converted file says of itself. Its format decides where in the file that is kept."""

from pathlib import Path

from pydantic import Field

from estimator_cls.errors import InputError
from estimator_cls.formats.record import LABELS_TEXT, FileFormat
from estimator_cls.formats.registry import file_format_of, suffixes
from estimator_cls.runs.manifest import Manifest, labels_text, parse_manifest

__all__ = [
    "Description",
    "format_of_file",
    "read_description",
    "with_description",
]

_MANIFEST = "manifest.json"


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


def format_of_file(path: Path) -> FileFormat:
    """Return a converted file's format. Raise `InputError` if it is unknown or not installed."""
    file_format = file_format_of(path)
    if file_format is None:
        raise InputError(f"{path} is no converted model. Give a file that ends in {suffixes()}.")
    file_format.require_packages()
    return file_format


def with_description(content: bytes, file_format: FileFormat, description: Description) -> bytes:
    """Return a file's content with a description inside it, in place of any that it had."""
    texts = {
        LABELS_TEXT: labels_text(description.labels),
        _MANIFEST: description.model_dump_json(indent=2) + "\n",
    }
    return file_format.with_texts(content, texts)


def read_description(path: Path) -> Description:
    """Read what a converted file says of itself."""
    text = format_of_file(path).read_text(path, _MANIFEST)
    if text is None:
        raise InputError(
            f"{path} is damaged, or carries no labels and resize rule. Write it with "
            "`estimator-cls export`."
        )
    return parse_manifest(text, path, Description)
