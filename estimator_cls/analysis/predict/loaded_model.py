"""A model that is loaded once, and then answers any number of calls."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from estimator_cls.analysis.predict.label_images import Labelling
from estimator_cls.analysis.predict.rows import Predictions
from estimator_cls.config import Config
from estimator_cls.data.in_memory import Images
from estimator_cls.data.layout import some
from estimator_cls.data.readers.files import is_image_name
from estimator_cls.errors import InputError, require_positive
from estimator_cls.predictors.interface import Predictor
from estimator_cls.support.results import Record, Result
from estimator_cls.support.urls import as_location

__all__ = ["Model", "predictor_of"]


class Model(Result, contextlib.AbstractContextManager["Model"]):
    """A classifier that `api.load` has loaded, or one on a server. Threads may share it."""

    def __init__(self, predictor: Predictor, config: Config) -> None:
        self._open: Predictor | None = predictor
        self._config, self._source = config, predictor.source
        self._class_names, self._multi_label = (
            predictor.class_names,
            predictor.rule.task.multi_label,
        )

    @property
    def class_names(self) -> Sequence[str]:
        """The classes, in the order of the probabilities."""
        return self._class_names

    @property
    def multi_label(self) -> bool:
        """Whether an image may have any number of classes."""
        return self._multi_label

    def predict(self, images: Images, *, top_k: int = 3, batch_size: int = 32) -> Predictions:
        """Label images. A file that cannot be read gets a row with its error.

        Args:
            images: One or many paths, files' bytes, PIL images or NumPy arrays, a DataFrame or a
                Hugging Face data set with a column of these, or anything that `--data` takes.
            top_k: How many of the likeliest classes a row has.
            batch_size: Images at a time.

        Returns:
            A list with a `Prediction` for each image, in order, even if there is just one.

        Raises:
            InputError: Something is no image, or an array's layout or range is ambiguous.
        """
        require_positive(top_k=top_k, batch_size=batch_size)
        images = [None] if images is None else images  # Else it would mean the config's data.
        config, listed = self._config, isinstance(images, str | Path)
        if listed := listed and not is_image_name(str(images)):
            config = config.model_copy(deep=True)
            config.data.path = as_location(str(images))
        return Labelling(
            predictor_of(self), None if listed else images, config, top_k, batch_size
        ).rows()

    def close(self) -> None:
        """Free its memory, or close its connection."""
        if self._open:
            self._open.close()
        self._open = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _headline(self) -> str:
        return f"{self._source}, for {some(self.class_names)}"

    def _records(self) -> list[Record]:
        return [{"id": at, "class": name} for at, name in enumerate(self.class_names)]


def predictor_of(model: Model) -> Predictor:
    """Give what runs a model, unless it has been closed."""
    if model._open is None:
        raise InputError(f"The model has been closed. Load it again: {model}.")
    return model._open
