"""What every form of a classifier can do."""

import abc
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import numpy as np

from estimator_cls.data.images.spec import Conversion, ImageSpec
from estimator_cls.errors import InputError
from estimator_cls.metrics.decision import DecisionRule
from estimator_cls.predictors.status import invalid, without_nodes
from estimator_cls.runs.manifest import ModelInfo

__all__ = ["INSPECTED", "Answers", "Predictor"]

Answers = dict[str, np.ndarray]
# The extras that a caller may ask for, and what the `model_fn` calls each.
INSPECTED = {"logits": "logits", "embeddings": "embedding"}
_USUAL_BATCH = 32


class Predictor(abc.ABC):
    """Answers image files. `source` names it in messages, and `info` is what is known of it."""

    # Whether the files cross a network to reach it.
    is_remote = False
    # Whether it is safe, and quicker, to call `run` from two threads.
    gains_from_threads = False

    def __init__(
        self, source: str, class_names: Sequence[str], info: ModelInfo, step: int | None
    ) -> None:
        self.source = source
        self.class_names = tuple(class_names)
        self.info = info
        self.step = step

    @property
    def rule(self) -> DecisionRule:
        """How its logits become answers."""
        return DecisionRule.stored_in(self.info)

    @property
    def has_novelty(self) -> bool:
        """Whether it answers `unknown` and `novelty`."""
        return "unknown_rate" in self.info

    @property
    def has_peak(self) -> bool:
        """Whether it answers `peak`."""
        return self.info.get("has_peak", False)

    @property
    def output_names(self) -> list[str]:
        """What `run` returns, besides any extras."""
        decision = ["predicted"] * self.rule.task.multi_label + ["class_ids"] * bool(
            self.rule.positives
        )
        extras = ["unknown", "novelty"] * self.has_novelty + ["peak"] * self.has_peak
        return ["probabilities", *decision, *extras]

    @property
    def conversion(self) -> Conversion:
        """How a scientific image must be converted for it."""
        return Conversion.stored_in(self.info.get("preprocessing", {}))

    @property
    def spec(self) -> ImageSpec:
        """How it turns a file into pixels."""
        try:
            return ImageSpec(**self.info["preprocessing"] | self.conversion._asdict())
        except (KeyError, TypeError) as error:
            raise InputError(f"{self.source} has no resize rule. Export it again.") from error

    def run(self, files: Sequence[bytes]) -> Answers:
        """Return its `output_names` and any extras, with a row for each file.

        A file that cannot be decoded is a `ServingError` with the code INVALID_ARGUMENT.
        """
        answers = self._answer(files)
        shape = answers["probabilities"].shape
        if shape[1:] != (len(self.class_names),):
            raise InputError(
                f"{self.source} has {len(self.class_names)} labels and {shape[-1]} outputs. "
                "Restore its labels.txt, or export again."
            )
        return answers

    @abc.abstractmethod
    def _answer(self, files: Sequence[bytes]) -> Answers: ...

    def close(self) -> None:  # noqa: B027
        """Release its session or connection, if it has one."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def pixels(self, files: Sequence[bytes]) -> np.ndarray:
        """Decode and resize files with the one preprocessing function."""
        from estimator_cls.data.images.preprocess import preprocess_batch

        with _rejecting_bad_files():
            return np.asarray(preprocess_batch(list(files), self.spec))

    def through_pixels(
        self, files: Sequence[bytes], answer: Callable[[np.ndarray], Answers]
    ) -> Answers:
        """Answer files by a function of their pixels, with any `peak` in each photo's own."""
        from estimator_cls.data.images.preprocess import in_photo, preprocess_with_sizes

        def answered(batch: Sequence[bytes]) -> Answers:
            if not self.has_peak:
                return answer(self.pixels(batch))
            with _rejecting_bad_files():
                photos = preprocess_with_sizes(list(batch), self.spec)
            answers = answer(np.asarray(photos["image"]))
            return answers | {
                "peak": np.asarray(in_photo(answers["peak"], photos["size"], self.spec))
            }

        size = self.spec.batch_size(_USUAL_BATCH)
        parts = [answered(files[at : at + size]) for at in range(0, len(files) or 1, size)]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


@contextlib.contextmanager
def _rejecting_bad_files() -> Iterator[None]:
    import tensorflow as tf

    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        raise invalid(without_nodes(error.message)) from error
