"""The classifier's `input_fn`s: images, or the cached output of a stage's frozen blocks."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, cast

import keras
import numpy as np
import tensorflow as tf
from easydict import EasyDict

from estimator_cls.data.index import DataIndex
from estimator_cls.data.inputs import eval_dataset, index_batches, train_dataset, without_autotune
from estimator_cls.data.sampling import example_weights, spread, targets_of
from estimator_cls.data.splits import object_numbers
from estimator_cls.estimator.contract import Nest
from estimator_cls.estimator.distributed.worker_group import current_group, share_of
from estimator_cls.features.extractor import Extractor, Pass
from estimator_cls.features.shards import Rows
from estimator_cls.metrics.neighbours import near_groups
from estimator_cls.models.classifier import Classifier
from estimator_cls.models.decisions import TRAINED_OBJECT
from estimator_cls.models.heads import ReadoutHead
from estimator_cls.models.novelty_variables import FITTED_IMAGES, NoveltyVariables
from estimator_cls.models.parts import get_classifier, get_decisions, get_novelty
from estimator_cls.models.spec import HeadStage, RidgeStage, StageSchedule, TuneStage
from estimator_cls.models.train_mode import auxiliary_layer
from estimator_cls.recipe.evidence import labels_of
from estimator_cls.recipe.plan import Plan
from estimator_cls.runs.folder import RunFolder
from estimator_cls.training.teaching import Taught

__all__ = ["InputFns"]

_log = logging.getLogger(__name__)
_STATISTICS_BYTES = 64 * 2**20
_READ_ROWS = 64
_Context: TypeAlias = tf.distribute.InputContext


def _share(context: _Context) -> Callable[[int], slice]:
    return functools.partial(
        share_of, rank=context.input_pipeline_id, size=context.num_input_pipelines
    )


class InputFns:
    """A plan's inputs. Each reads just this worker's share of the batches of `params.stage`.

    `blocks` are the network's, if the run has loaded them in order to measure. A student trains
    on what `taught` gives.
    """

    def __init__(
        self,
        plan: Plan,
        index: DataIndex,
        blocks: Sequence[keras.Layer] = (),
        taught: Callable[[], Taught] | None = None,
    ) -> None:
        self._blocks, self._taught = blocks, taught and functools.cache(taught)
        self._plan, self._model, self._data = plan, plan.model, plan.config.data
        self._project, self._seed = plan.config.project, plan.config.train.seed
        self._memory = plan.config.train.feature_memory_mb * 2**20
        self._train, self._val = index.splits["train"], index.splits["val"]
        self._classes = len(index.class_names)
        self._extractor: Extractor | None = None
        numbers, count = object_numbers([*self._train, *self._val]), len(self._train)
        self._objects = {"train": numbers[:count], "val": numbers[count:]}
        # Once the head is solved on the validation images too, each one's answer without it.
        self.held_out_logits: np.ndarray | None = None
        # An earlier run may have been tuned on them, and then they look better than new ones will.
        start = plan.model.warm_start.path
        self._blocks_know_training_images = bool(start and RunFolder.containing(start))
        # Float32 gives the export's own numbers. Images that the head learns from have none.
        learnt = plan.model.learns_validation
        self.validation_precision = plan.stages[-1].precision if learnt else "float32"

    def train(self, params: EasyDict, start_step: int, input_context: _Context) -> tf.data.Dataset:
        """The stage's training batches, from its step `start_step` on."""
        classifier, stage = self._classifier(params), params.stage
        if classifier and self._plan.tunes:  # Finds a wrong name now, not after the head's stage.
            auxiliary_layer(classifier, self._model.settings.auxiliary_layer)
        if classifier and isinstance(stage, TuneStage) and stage.clears_head and start_step == 0:
            cast(ReadoutHead, classifier.head).clear()
        share = _share(input_context)
        order = {
            "num_classes": self._classes,
            "config": self._data,
            "batch_size": stage.batch_size,
            "seed": self._seed,
            "start_step": start_step,
        }
        if not (classifier and (depth := self._cached_depth(classifier, stage))):
            examples, teacher = self._taught() if self._taught else (self._train, None)
            image = self._model.image
            return train_dataset(examples, spec=image, share=share, teacher=teacher, **order)
        views = [self._rows(classifier, "train", depth, v) for v in range(1 + stage.cached_views)]
        self._rows(classifier, "val", depth)  # Now, rather than in the middle of the steps.
        size = len(self._train) * classifier.bytes_at(depth)
        if isinstance(stage, HeadStage) and (novelty := get_novelty(self._model)):
            self._fit_novelty(classifier, novelty)
        if isinstance(stage, RidgeStage):
            self._solve(classifier, stage)
        elif isinstance(stage, HeadStage) and start_step == 0:
            sample = np.arange(0, len(self._train), size // _STATISTICS_BYTES + 1)
            classifier.head.standardise(views[0][sample])
        if len(views) * size <= self._memory:
            for rows in views:
                rows.load()
        own = share(stage.batch_size)
        weights = example_weights(self._train, self._classes, self._data)

        def gather(step: np.ndarray, positions: np.ndarray) -> list[np.ndarray]:
            dice = np.random.default_rng([self._seed, int(step)])
            chosen = dice.integers(len(views), size=len(positions))[own]
            positions = positions[own]
            activations = np.empty((len(positions), *views[0].shape), np.float32)
            for view, rows in enumerate(views):
                activations[chosen == view] = rows[positions[chosen == view]]
            targets = targets_of([self._train[at] for at in positions], self._classes)
            return [activations, targets, weights[positions]]

        batches = index_batches(self._train, **order).enumerate(start_step)
        return self._as_batches(batches, gather, views[0], own.stop - own.start)

    def _classifier(self, params: EasyDict) -> Classifier | None:
        own = self._model.plugins.model_fn
        return None if own else get_classifier(self._model, params.fresh, self._blocks)

    def features(self, classifier: Classifier, split: str, positions: np.ndarray) -> np.ndarray:
        """Read the frozen network's output for some images of `train` or `val`."""
        return self._rows(classifier, split, classifier.full_depth)[positions]

    def embeddings(self, classifier: Classifier, split: str, positions: np.ndarray) -> np.ndarray:
        """Read just their embeddings, a few at a time, since the features may be far wider."""
        rows = self._rows(classifier, split, classifier.full_depth)
        embeddings = np.empty((len(positions), classifier.head.embedding_width), np.float32)
        for some in (slice(at, at + _READ_ROWS) for at in range(0, len(positions), _READ_ROWS)):
            embeddings[some] = classifier.head.embedding(rows[positions[some]])
        return embeddings

    def _fit_novelty(self, classifier: Classifier, novelty: NoveltyVariables) -> None:
        count = len(self._train)
        chosen = spread(count + len(self._val), FITTED_IMAGES)
        if self._blocks_know_training_images:
            chosen = count + spread(len(self._val), FITTED_IMAGES)
        parts = {"train": chosen[chosen < count], "val": chosen[chosen >= count] - count}
        embeddings = np.concatenate([self.embeddings(classifier, *part) for part in parts.items()])
        examples = [*self._train, *self._val]
        novelty.fit(embeddings, targets_of([examples[at] for at in chosen], self._classes))

    def _solve(self, classifier: Classifier, stage: RidgeStage) -> None:
        """Solve the head. A resumed run does so again, for the validation images' answers."""
        splits = {"train": self._train, "val": self._val if self._model.learns_validation else ()}
        features = np.concatenate(
            [self.features(classifier, split, np.arange(len(own))) for split, own in splits.items()]
        )
        examples = [example for own in splits.values() for example in own]
        labels = labels_of(examples, self._classes, self._model.multi_label, self._data)
        head = cast(ReadoutHead, classifier.head)
        groups = near_groups(head.embedding(features), labels.targets, labels.groups)
        labels = dataclasses.replace(labels, groups=groups)
        held_out, count = head.solve(features, labels, stage.penalties[0]), len(self._train)
        kept = slice(0 if self._blocks_know_training_images else count)
        answers = held_out[kept], labels.targets[kept], self._objects["train"][kept]
        get_decisions(self._model).keep_training_answers(*answers)
        if (group := current_group()).size > 1:  # Unlike CPUs would round differently.
            own = [variable.numpy() for variable in head.weights]
            for variable, value in zip(head.weights, group.gather_arrays(own)[0], strict=True):
                variable.assign(value)
        if self._model.learns_validation:
            self.held_out_logits = held_out[count:]

    def val(self, params: EasyDict, input_context: _Context) -> tf.data.Dataset:
        """Every validation image once."""
        return self._evaluated(params, "val", len(self._val), _share(input_context))

    def train_eval(self, params: EasyDict, input_context: _Context) -> tf.data.Dataset:
        """Some training images without augmentation, evenly spread."""
        count = self._plan.config.train.eval_train_examples
        return self._evaluated(params, "train", count, _share(input_context))

    def _evaluated(
        self, params: EasyDict, split: str, count: int, share: Callable[[int], slice]
    ) -> tf.data.Dataset:
        classifier, stage = self._classifier(params), params.stage
        examples = self._val if split == "val" else self._train
        chosen, batch = spread(len(examples), count), stage.batch_size // stage.accumulation_steps
        solved = split == "val" and isinstance(stage, RidgeStage)
        held_out, objects = self.held_out_logits if solved else None, self._objects[split]
        if held_out is None:
            objects = np.where(np.isin(objects, self._objects["train"]), TRAINED_OBJECT, objects)
        if not (classifier and (depth := self._cached_depth(classifier, stage))):
            return eval_dataset(
                [examples[at] for at in chosen],
                num_classes=self._classes,
                spec=self._model.image,
                config=self._data,
                batch_size=batch,
                share=share,
                objects=objects[chosen],
            )
        rows = self._rows(classifier, split, depth)
        extras = {"objects": objects.astype(np.float32)}
        if held_out is not None:
            extras["held_out_logits"] = held_out

        def gather(positions: np.ndarray) -> list[np.ndarray]:
            positions = positions[share(len(positions))]
            targets = targets_of([examples[at] for at in positions], self._classes)
            arrays = [rows[positions], targets, np.ones(len(positions), np.float32)]
            return [*arrays, *(values[positions] for values in extras.values())]

        batches = tf.data.Dataset.from_tensor_slices(chosen).batch(batch)
        return self._as_batches(batches, gather, rows, None, extras)

    def _cached_depth(self, classifier: Classifier, stage: StageSchedule) -> int:
        """The depth that is cached. It is 0 if nothing is frozen, or if that would not fit."""
        if self._model.simulates_int8:
            return 0  # Frozen blocks are rounded too, under ranges that keep changing.
        if self._taught:
            return 0
        depth = classifier.frozen_depth(stage)
        rows = (1 + stage.cached_views) * len(self._train) + len(self._val)
        too_large = rows * classifier.bytes_at(depth) > self._project.cache_size_gb * 2**30
        if depth and too_large and not isinstance(stage, HeadStage):
            _log.debug("The frozen blocks' output exceeds project.cache_size_gb; recomputing it.")
            return 0
        return depth

    def extractor(self, classifier: Classifier) -> Extractor:
        """Get the one extractor of the run's classifier."""
        if self._extractor is None:
            self._extractor = Extractor(classifier, self._data, self._seed, self._project.cache_dir)
        return self._extractor

    def _rows(self, classifier: Classifier, split: str, depth: int, view: int = 0) -> Rows:
        extractor, via, last = self.extractor(classifier), 0, self._plan.stages[-1]
        may_tune = len(self._plan.stages) > 1 and self._plan.config.train.tune is not False
        if may_tune and depth == classifier.full_depth:
            # Fine-tuning may want this on the way; it is kept if that costs little.
            via = self._cached_depth(classifier, last)
            if via == depth or len(self._train) * classifier.bytes_at(via) > self._memory:
                via = 0
        if split == "val":
            wanted = Pass(depth, 0, self.validation_precision)
            return extractor.rows(self._val, wanted, "Validation features", via)
        title = "Training features" + (f", augmented view {view}" if view else "")
        return extractor.rows(self._train, Pass(depth, view, last.precision), title, via)

    def _as_batches(
        self,
        source: tf.data.Dataset,
        gather: Callable[..., object],
        rows: Rows,
        size: int | None,
        extras: Mapping[str, np.ndarray] | None = None,
    ) -> tf.data.Dataset:
        shapes = {"targets": (size, self._classes), "weights": (size,)}
        shapes |= {name: (size, *values.shape[1:]) for name, values in (extras or {}).items()}

        @tf.autograph.experimental.do_not_convert
        def load(*arguments: tf.Tensor) -> Nest:
            values = tf.numpy_function(gather, arguments, [tf.float32] * (1 + len(shapes)))
            labels = zip(shapes, map(tf.ensure_shape, values[1:], shapes.values()), strict=True)
            return {"activations": tf.ensure_shape(values[0], (size, *rows.shape))}, dict(labels)

        return without_autotune(source.map(load).prefetch(1))
