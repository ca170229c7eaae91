"""The classifier's `input_fn`s: images, or the cached output of a stage's frozen blocks."""

import functools
from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np
import tensorflow as tf
from easydict import EasyDict

from estimator_cls.data.inputs import eval_dataset, index_batches, train_dataset, without_autotune
from estimator_cls.data.sampling import example_weights, spread, targets_of
from estimator_cls.data.splits import object_numbers
from estimator_cls.estimator.contract import Nest
from estimator_cls.estimator.distributed.worker_group import share_of
from estimator_cls.features.shards import Rows
from estimator_cls.models.decisions import TRAINED_OBJECT
from estimator_cls.training.job import Job
from estimator_cls.training.teaching import Taught, taught_examples

__all__ = ["InputFns"]

_Context: TypeAlias = tf.distribute.InputContext
# From the size of a batch to this worker's part of it.
_Share: TypeAlias = Callable[[int], slice]


def _share(context: _Context) -> _Share:
    return functools.partial(
        share_of, rank=context.input_pipeline_id, size=context.num_input_pipelines
    )


class InputFns:
    """A job's inputs. Each reads just this worker's share of the batches of `params.stage`."""

    def __init__(self, job: Job) -> None:
        self._job, self._model, self._config = job, job.recipe.model, job.recipe.config
        self._train, self._val = job.index.splits["train"], job.index.splits["val"]
        self._classes = len(job.index.class_names)

    def train(self, params: EasyDict, start_step: int, input_context: _Context) -> tf.data.Dataset:
        """The stage's training batches, from its step `start_step` on."""
        stage, share, seed = params.stage, _share(input_context), self._config.train.seed
        order = {
            "num_classes": self._classes,
            "config": self._config.data,
            "batch_size": stage.batch_size,
            "seed": seed,
            "start_step": start_step,
        }
        depth = self._cached_depth(params)
        if not depth:
            examples, teacher = self._taught
            image = self._model.image
            return train_dataset(examples, spec=image, share=share, teacher=teacher, **order)

        views = self._training_views(params, depth)
        part = share(stage.batch_size)
        weights = example_weights(self._train, self._classes, self._config.data)

        def views_of(step: int, positions: np.ndarray) -> np.ndarray:
            if not 0 < (self._config.train.epochs or 0) <= len(views):
                return np.random.default_rng([seed, step]).integers(len(views), size=len(positions))
            # In so few epochs, draws would repeat some views and miss a third of them.
            epochs = (step * stage.batch_size + np.arange(len(positions))) // len(self._train)
            return np.asarray((positions + epochs) % len(views))

        def gather(step: np.ndarray, positions: np.ndarray) -> list[np.ndarray]:
            chosen_views = views_of(int(step), positions)[part]
            positions = positions[part]
            activations = np.empty((len(positions), *views[0].shape), np.float32)
            for view, rows in enumerate(views):
                activations[chosen_views == view] = rows[positions[chosen_views == view]]
            targets = targets_of([self._train[at] for at in positions], self._classes)
            return [activations, targets, weights[positions]]

        batches = index_batches(self._train, **order).enumerate(start_step)
        size = part.stop - part.start
        labels = {"targets": (size, self._classes), "weights": (size,)}
        return _gathered(batches, gather, (size, *views[0].shape), labels)

    def val(self, params: EasyDict, input_context: _Context) -> tf.data.Dataset:
        """Every validation image once."""
        return self._evaluated(params, "val", len(self._val), _share(input_context))

    def train_eval(self, params: EasyDict, input_context: _Context) -> tf.data.Dataset:
        """Some training images without augmentation, evenly spread."""
        count = self._config.train.eval_train_examples
        return self._evaluated(params, "train", count, _share(input_context))

    @functools.cached_property
    def _taught(self) -> Taught:
        job = self._job
        if not self._config.train.teacher:
            return Taught(self._train, None)
        return taught_examples(job.recipe, job.index, job.unlabelled, job.run)

    def _cached_depth(self, params: EasyDict) -> int:
        if self._model.plugins.model_fn:
            return 0
        return self._job.cached_depth(self._job.classifier(params.fresh), params.stage)

    def _training_views(self, params: EasyDict, depth: int) -> list[Rows]:
        """Get the plain and the augmented views, in memory if they fit."""
        classifier = self._job.classifier(params.fresh)
        bank, numbers = self._job.bank(classifier), range(1 + params.stage.cached_views)
        views = [bank.rows("train", depth=depth, view=number) for number in numbers]
        bank.rows("val", depth=depth)  # Now, rather than in the middle of the steps.
        size = len(views) * len(self._train) * classifier.bytes_at(depth)
        if size <= self._config.train.feature_memory_mb * 2**20:
            for rows in views:
                rows.load()
        return views

    def _objects(self, split: str) -> np.ndarray:
        """Number the objects that a split's images show, and mark those that are trained on."""
        numbers = object_numbers([*self._train, *self._val])
        trained, validated = np.split(numbers, [len(self._train)])
        shown = validated if split == "val" else trained
        return np.where(np.isin(shown, trained), TRAINED_OBJECT, shown)

    def _evaluated(
        self, params: EasyDict, split: str, count: int, share: _Share
    ) -> tf.data.Dataset:
        examples, objects = self._job.index.splits[split], self._objects(split)
        chosen = spread(len(examples), count)
        batch_size = params.stage.batch_size // params.stage.accumulation_steps
        depth = self._cached_depth(params)
        if not depth:
            return eval_dataset(
                [examples[at] for at in chosen],
                num_classes=self._classes,
                spec=self._model.image,
                config=self._config.data,
                batch_size=batch_size,
                share=share,
                objects=objects[chosen],
            )
        rows = self._job.bank(self._job.classifier(params.fresh)).rows(split, depth=depth)

        def gather(positions: np.ndarray) -> list[np.ndarray]:
            positions = positions[share(len(positions))]
            targets = targets_of([examples[at] for at in positions], self._classes)
            weights = np.ones(len(positions), np.float32)
            return [rows[positions], targets, weights, objects[positions].astype(np.float32)]

        batches = tf.data.Dataset.from_tensor_slices(chosen).batch(batch_size)
        labels = {"targets": (None, self._classes), "weights": (None,), "objects": (None,)}
        return _gathered(batches, gather, (None, *rows.shape), labels)


def _gathered(
    source: tf.data.Dataset,
    gather: Callable[..., object],
    shape: tuple[int | None, ...],
    label_shapes: Mapping[str, tuple[int | None, ...]],
) -> tf.data.Dataset:
    """Make batches with `gather`, which gives the activations and then each of the labels."""

    @tf.autograph.experimental.do_not_convert
    def load(*arguments: tf.Tensor) -> Nest:
        types = [tf.float32] * (1 + len(label_shapes))
        activations, *values = tf.numpy_function(gather, arguments, types)
        shaped = map(tf.ensure_shape, values, label_shapes.values())
        labels = dict(zip(label_shapes, shaped, strict=True))
        return {"activations": tf.ensure_shape(activations, shape)}, labels

    return without_autotune(source.map(load).prefetch(1))
