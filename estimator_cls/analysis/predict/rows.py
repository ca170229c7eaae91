"""Labelling a stream of images: one `Prediction` for each, in order, whatever goes wrong."""

import contextlib
import itertools
from collections import ChainMap
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, SupportsIndex, overload

import numpy as np

from estimator_cls.config.data import DataConfig
from estimator_cls.data.convert import open_image, upright_rgb
from estimator_cls.data.images.pictures import data_url
from estimator_cls.data.images.spec import Conversion
from estimator_cls.data.streaming import Item, Pending, read_item
from estimator_cls.errors import InputError
from estimator_cls.metrics.scores import ranked_classes
from estimator_cls.predictors.interface import Predictor
from estimator_cls.predictors.status import ServingError, StatusCode
from estimator_cls.support.meter import metered
from estimator_cls.support.results import Record, Result, picture_html

if TYPE_CHECKING:
    import pandas

__all__ = ["Prediction", "Predictions", "predictions"]

# Still under a server's 100 MiB once it is base64.
_MAX_REQUEST_BYTES = 64 * 2**20
_WORDED, _THUMBNAIL_SIDE = 5, 128


@dataclass(frozen=True)
class Prediction:
    """An image that could not be labelled has only its `id` and an `error`."""

    id: str
    class_name: str | None = None
    probability: float | None = None
    # (class, probability): the answer, and then the likeliest others.
    top_k: tuple[tuple[str, float], ...] = ()
    # Of a multi-label model: the classes that reach their thresholds.
    predicted: tuple[str, ...] | None = None
    error: str | None = None
    # `probabilities`, and whatever else was asked for.
    arrays: dict[str, np.ndarray] = field(default_factory=dict, repr=False, compare=False)
    # Whether the image is unlike the model's own, and the score behind that. None if it cannot say.
    unknown: bool | None = None
    novelty: float | None = None


class Predictions(Result, list[Prediction]):
    """A list with a `Prediction` for each image."""

    def __init__(
        self,
        rows: Iterable[Prediction] = (),
        images: Iterable[Pending] = (),
        index: "pandas.Index | None" = None,
    ) -> None:
        list.__init__(self, rows)
        self._images = {image.id: image for image in images}
        self._index = None if index is None else index[: len(self)]

    @overload
    def __getitem__(self, at: SupportsIndex) -> Prediction: ...
    @overload
    def __getitem__(self, at: slice) -> "Predictions": ...
    def __getitem__(self, at: SupportsIndex | slice) -> "Prediction | Predictions":
        if not isinstance(at, slice):
            return super().__getitem__(at)
        index = None if self._index is None else self._index[at]
        return Predictions(super().__getitem__(at), self._images.values(), index)

    def to_pandas(self) -> "pandas.DataFrame":
        """Give its table as a DataFrame, with the index of the one that held the images, if any."""
        table = super().to_pandas()
        fits = self._index is not None and len(self._index) == len(table)
        return table.set_axis(self._index) if fits else table

    def _headline(self) -> str:
        def worded(row: Prediction) -> str:
            if row.error:
                return f"error ({row.error})"
            said = row.class_name if row.predicted is None else "+".join(row.predicted) or "none"
            return f"{said} {row.probability:.1%}" + " (unknown)" * bool(row.unknown)

        more = f", and {len(self) - _WORDED:,} more" * (len(self) > _WORDED)
        return ", ".join(map(worded, self[:_WORDED])) + more or "no images"

    def _records(self) -> Iterator[Record]:
        names = ("id", "class_name", "probability", "predicted", "unknown", "novelty", "error")
        used = [name for name in names if any(getattr(row, name) is not None for row in self)]
        for row in self:
            others = enumerate(row.top_k[1:], 2)
            ranks = ({f"class_{at}": name, f"probability_{at}": p} for at, (name, p) in others)
            yield {name: getattr(row, name) for name in used} | dict(ChainMap(*[*ranks][::-1]))

    def _pictures(self, rows: int) -> list[str]:
        return [picture_html(_thumbnail(self._images.get(row.id))) for row in self[:rows]]


def _thumbnail(image: Pending | None) -> str:
    with contextlib.suppress(InputError):
        if image and (content := read_item(image, DataConfig(), Conversion(), False).content):
            with open_image(content, DataConfig().max_megapixels) as opened:
                (picture := upright_rgb(opened)).thumbnail((_THUMBNAIL_SIDE,) * 2)
                return data_url(picture)
    return ""


def predictions(
    predictor: Predictor,
    images: Iterable[Pending],
    count: int,
    config: DataConfig,
    batch_size: int,
    top_k: int,
) -> Generator[Prediction, None, None]:
    """Label the first `count` images."""
    batches = _read_ahead(itertools.islice(images, count), config, predictor, batch_size)
    for batch in metered(batches, count, "Predicting"):
        answered = iter(_answer(predictor, [item for item in batch if not item.fault], top_k))
        for item in batch:
            row = Prediction(item.id, error=item.fault) if item.fault else next(answered)
            if row.error and config.strict:
                raise InputError(f"{row.id}: {row.error}. Repair or remove it, or drop --strict.")
            yield row


def _read_ahead(
    images: Iterator[Pending], config: DataConfig, predictor: Predictor, size: int
) -> Iterator[list[Item]]:
    """The next batch is read while the model works on this one."""

    def read() -> list[Item]:
        batch = itertools.islice(images, size)
        return [read_item(one, config, predictor.conversion, predictor.is_remote) for one in batch]

    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(read)
        while batch := coming.result():
            coming = reader.submit(read)
            yield batch


def _answer(predictor: Predictor, items: Sequence[Item], top_k: int) -> list[Prediction]:
    if not items:
        return []
    if len(items) == 1 or sum(len(item.content) for item in items) <= _MAX_REQUEST_BYTES:
        try:
            return _rows(predictor, items, top_k)
        except ServingError as error:
            if error.code != StatusCode.INVALID_ARGUMENT:
                raise
            if len(items) == 1:
                reason = " ".join(str(error).split())[:300]
                return [Prediction(items[0].id, error=f"the model rejects it: {reason}")]
    half = len(items) // 2  # The model does not say which image it was.
    return _answer(predictor, items[:half], top_k) + _answer(predictor, items[half:], top_k)


def _rows(predictor: Predictor, items: Sequence[Item], top_k: int) -> list[Prediction]:
    answers, names = predictor.run([item.content for item in items]), predictor.class_names
    rows, preference = [], answers["probabilities"].copy()
    if (decided := answers.pop("class_ids", None)) is not None:
        preference[np.arange(len(items)), decided] = np.inf
    for at, ranking in enumerate(ranked_classes(preference)[:, :top_k]):
        arrays = {name: array[at] for name, array in answers.items()}
        if not np.isfinite(arrays["probabilities"]).all():
            rows.append(Prediction(items[at].id, error="the model gives NaN or infinity"))
            continue
        # Through text, so that a float32 does not grow digits that it never had.
        top = tuple((names[c], float(str(arrays["probabilities"][c]))) for c in ranking)
        said = arrays.get("predicted")
        predicted = None if said is None else tuple(names[c] for c in np.flatnonzero(said))
        row = Prediction(items[at].id, *top[0], top, predicted, arrays=arrays)
        if "novelty" in arrays:
            row = replace(
                row, unknown=bool(arrays["unknown"]), novelty=float(str(arrays["novelty"]))
            )
        rows.append(row)
    return rows
