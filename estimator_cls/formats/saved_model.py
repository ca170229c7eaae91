"""The SavedModel: the format that training writes, and from which the others are converted."""

from estimator_cls.formats.record import Format

__all__ = ["SavedModel"]


class SavedModel(Format):
    """A folder for TensorFlow Serving. `exporters/` writes it, and `predictors/` runs it."""

    name = "saved_model"
    title = "SavedModel"
    suffix = ""
