"""Traces a `model_fn` into a training step, an evaluation step and a prediction function."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf
from easydict import EasyDict

from estimator_cls.estimator.contract import (
    EstimatorSpec,
    GatheredMetric,
    ModeKeys,
    Nest,
    RunConfig,
)
from estimator_cls.estimator.loss_scaling import loss_scale_state, scales_loss
from estimator_cls.estimator.store import Store
from estimator_cls.estimator.updates import apply_gradients, batch_size, replica_gradients
from estimator_cls.plugins import call_with

__all__ = ["FIT", "Graph", "Graphs", "TraceSettings", "split_batch"]

# The name under which `evaluation_fit` travels with the gathered metrics.
FIT = " fit"


@dataclass(frozen=True)
class TraceSettings:
    """What a trace depends on besides the mode and the input's structure."""

    name: str = ""
    steps: int | None = None
    params: Mapping[str, object] = field(default_factory=dict, compare=False)
    accumulation_steps: int = 1


@dataclass
class Graph:
    """One traced function, and what was learnt about it while tracing."""

    run: tf.types.experimental.ConcreteFunction = None
    objects_used: set[str] = field(default_factory=set)
    # The NumPy half of each GatheredMetric, noted while tracing.
    gathered: dict[str, Callable[..., Any]] = field(default_factory=dict)
    # A training step gives its scalars as one vector, and this is the structure that they had.
    scalars: Nest = None

    def step(self, batch: Nest) -> dict[str, Any]:
        """Take a training step, and read all of its scalars with one copy from the device."""
        return dict(tf.nest.pack_sequence_as(self.scalars, self.run(batch).numpy().tolist()))


def split_batch(batch: Nest) -> tuple[Nest, "Nest | None"]:
    """Features and labels. A batch that is not a pair has no labels."""
    return (batch[0], batch[1]) if isinstance(batch, tuple) and len(batch) == 2 else (batch, None)


def _total_and_count(values: tf.Tensor, examples: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    values = tf.cast(values, tf.float64)
    if values.shape.rank != 0:
        return tf.reduce_sum(values), tf.cast(tf.size(values), tf.float64)
    count = tf.cast(examples, tf.float64)
    return tf.math.multiply_no_nan(values, count), count  # A replica's share may be empty.


@dataclass
class Graphs:
    """Traces a `model_fn` once for each mode, stage and structure of input."""

    _model_fn: Callable[..., EstimatorSpec]
    _params: Mapping[str, object]
    _config: RunConfig
    _strategy: tf.distribute.Strategy
    _store: Store
    _traced: dict[tuple[ModeKeys, TraceSettings, str], Graph] = field(default_factory=dict)

    def params(self, stage: TraceSettings) -> EasyDict:
        """A fresh copy, so that a `model_fn` that changes it affects no other trace."""
        return EasyDict({**self._params, **stage.params})

    def get(self, mode: ModeKeys, stage: TraceSettings, spec: Nest) -> Graph:
        """The function for one batch of structure `spec`, traced on first use."""
        key = (mode, stage, repr(spec))
        if key not in self._traced:
            body = {
                ModeKeys.TRAIN: self._train,
                ModeKeys.EVAL: self._evaluate,
                ModeKeys.PREDICT: self._predict,
            }[mode]
            graph = Graph()

            def model(batch: Nest) -> Nest:
                return body(batch, stage, graph)

            with self._store.tracing(stage.steps) as trace:
                # As under tf.estimator, Python control flow is not rewritten.
                graph.run = tf.function(model, autograph=False).get_concrete_function(spec)
            graph.objects_used = trace.used
            self._traced[key] = graph
        return self._traced[key]

    def _spec(
        self, features: Nest, labels: "Nest | None", mode: ModeKeys, stage: TraceSettings
    ) -> EstimatorSpec:
        spec = call_with(
            self._model_fn,
            features=features,
            labels=labels,
            mode=mode,
            params=self.params(stage),
            config=self._config,
        )
        if not isinstance(spec, EstimatorSpec):
            raise TypeError(f"model_fn must return an EstimatorSpec, not {type(spec).__name__}.")
        if spec.mode != mode:
            raise ValueError(f"model_fn was called in mode {mode} but returned mode {spec.mode}.")
        return spec

    def _train(self, batch: Nest, stage: TraceSettings, graph: Graph) -> tf.Tensor:
        specs = []

        def model(part: Nest) -> EstimatorSpec:
            return self._spec(*split_batch(part), ModeKeys.TRAIN, stage)

        def replica_step(
            share: Nest, examples: tf.Tensor
        ) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
            spec, gradients, results = replica_gradients(
                model, share, examples, stage.accumulation_steps, self._store
            )
            specs.append(spec)
            return results, apply_gradients(spec, gradients, self._store)

        local = self._strategy.experimental_local_results
        (examples,) = self._summed_over_workers(
            [tf.add_n([batch_size(share) for share in local(batch)])]
        )
        shares, updates_before = map(local, self._strategy.run(replica_step, (batch, examples)))
        self._store.global_step.assign_add(1)
        if specs[0].after_update:
            specs[0].after_update()
        totals = self._summed_over_workers(
            [tf.add_n([s[name] for s in shares]) for name in shares[0]]
        )
        optimizer = specs[0].optimizer
        scaled = scales_loss(optimizer)
        graph.scalars = {
            "results": dict(zip(shares[0], totals, strict=True)),
            "examples": examples,
            "loss_scale": loss_scale_state(optimizer, updates_before[0]) if scaled else {},
        }
        scalars = (tf.reshape(scalar, ()) for scalar in tf.nest.flatten(graph.scalars))
        return tf.stack([tf.cast(scalar, tf.float32) for scalar in scalars])

    def _summed_over_workers(self, scalars: list[tf.Tensor]) -> list[tf.Tensor]:
        """Sum each scalar over the workers of a cluster."""
        if not isinstance(self._strategy, tf.distribute.MultiWorkerMirroredStrategy):
            return scalars
        devices = len(self._strategy.extended.worker_devices)
        stacked = tf.stack([tf.reshape(scalar, ()) for scalar in scalars])
        copies = iter([stacked, *[tf.zeros_like(stacked)] * (devices - 1)])
        spread = self._strategy.experimental_distribute_values_from_function(lambda _: next(copies))
        return list(tf.unstack(self._strategy.reduce("SUM", spread, axis=None), len(scalars)))

    def _evaluate(self, batch: Nest, stage: TraceSettings, graph: Graph) -> Nest:
        def replica_step(share: Nest) -> Nest:
            spec = self._spec(*split_batch(share), ModeKeys.EVAL, stage)
            size = batch_size(share)
            results: dict[str, Any] = {"examples": size, "means": {}, "gathered": {}}
            fit = {FIT: spec.evaluation_fit} if spec.evaluation_fit else {}
            for name, metric in {"loss": spec.loss, **fit, **spec.eval_metric_ops}.items():
                if isinstance(metric, GatheredMetric):
                    graph.gathered[name] = metric.compute
                    results["gathered"][name] = list(metric.tensors)
                elif tf.is_tensor(metric):
                    results["means"][name] = _total_and_count(metric, size)
                else:
                    raise TypeError(
                        f"eval_metric_ops[{name!r}] must be a tensor of values to average, "
                        f"or a GatheredMetric, not a {type(metric).__name__}."
                    )
            return results

        return self._strategy.experimental_local_results(self._strategy.run(replica_step, (batch,)))

    def _predict(self, features: Nest, stage: TraceSettings, _: Graph) -> Nest:
        return self._spec(features, None, ModeKeys.PREDICT, stage).predictions
