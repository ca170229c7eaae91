"""Draws a run's heat maps over images."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from PIL import Image

from estimator_cls.analysis.explain.overlays import heat_over, overlay, peak_of
from estimator_cls.data.images.failures import naming_bad_images
from estimator_cls.data.images.pictures import picture_of
from estimator_cls.data.index import Example
from estimator_cls.data.inputs import view_dataset
from estimator_cls.models.heat_maps import logits_and_maps
from estimator_cls.models.saved_run import SavedRun
from estimator_cls.support.meter import metered

__all__ = ["HeatMapper"]

_BATCH = 16
_SIDE, _SMALLEST_SIDE = 512, 256


class Drawing(NamedTuple):
    """One image's class and map. `peak` is in shares of its width and height."""

    class_id: int
    probability: float
    grid: np.ndarray
    peak: tuple[float, float]
    picture: Image.Image


def _picture(example: Example) -> Image.Image:
    picture = picture_of(example, _SIDE)
    zoom = max(_SMALLEST_SIDE // max(picture.size), 1)
    return picture.resize((picture.width * zoom, picture.height * zoom), Image.Resampling.NEAREST)


class HeatMapper:
    """Draws where a run finds the `wanted` class, or each image's top one."""

    def __init__(self, run: SavedRun, wanted: int | None = None) -> None:
        self._run = run
        with run.restored() as (classifier, decisions, _):

            def explained(images: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
                logits, chosen, maps = logits_and_maps(classifier, images, wanted)
                probabilities = decisions.answers(logits)["probabilities"]
                return chosen, tf.gather(probabilities, chosen, batch_dims=1), maps

            images = tf.TensorSpec((None, *classifier.shape_at(0)))
            self._function = tf.function(explained, autograph=False).get_concrete_function(images)
        self._variables = self._function.variables  # A traced function does not keep them alive.

    def draw(self, examples: Sequence[Example]) -> Iterator[Drawing]:
        """Yield each example's drawing."""
        model, maps = self._run.model, self._maps(examples)
        for example, (chosen, probability, grid) in zip(examples, maps, strict=True):
            picture = _picture(example)
            heat = heat_over(grid, picture.size, model.image)
            # A model that gives a peak gives its highest cell, which smoothing may leave lower.
            cells = heat_over(grid, picture.size, model.image, False) if model.has_peak else heat
            peak = peak_of(cells)
            yield Drawing(chosen, probability, grid, peak, overlay(picture, heat, peak))

    def _maps(self, examples: Sequence[Example]) -> Iterator[tuple[int, float, np.ndarray]]:
        spec, data = self._run.model.image, self._run.config.data
        batches = view_dataset(
            examples, spec=spec, config=data, batch_size=spec.batch_size(_BATCH), seed=0, view=0
        )
        with naming_bad_images(examples, spec):
            for batch in metered(batches, len(examples), "Heat maps"):
                chosen, probabilities, maps = (tensor.numpy() for tensor in self._function(batch))
                yield from zip(chosen.tolist(), probabilities.tolist(), maps, strict=True)
