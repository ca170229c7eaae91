"""The loss of some logits: cross-entropy, or the user's objective with its metrics."""

from collections.abc import Mapping

import tensorflow as tf

from estimator_cls.config import PluginsConfig
from estimator_cls.errors import InputError
from estimator_cls.estimator.contract import GatheredMetric, ModeKeys
from estimator_cls.metrics.registry import METRICS
from estimator_cls.plugins import call_plugin
from estimator_cls.tasks import Task

__all__ = ["objective", "objective_metric_names", "smoothed"]

_TAKEN = {"loss", *METRICS, "global_step", "step", "split"}


def smoothed(targets: tf.Tensor, share: float, task: Task) -> tf.Tensor:
    """Spread a `share` of each target evenly over the outcomes."""
    outcomes = task.outcomes(targets.shape[1])
    return targets * (1 - share) + share / outcomes if share else targets


def objective(
    logits: tf.Tensor, targets: tf.Tensor, mode: ModeKeys, plugins: PluginsConfig, task: Task
) -> tuple[tf.Tensor, dict[str, tf.Tensor | GatheredMetric]]:
    """Trace each example's loss, or their mean, and any metrics by name."""
    reference = plugins.objective
    if not reference:
        return task.loss_in_graph(logits, targets), {}
    offered = {"logits": logits, "targets": targets, "mode": mode, "multi_label": task.multi_label}
    given = call_plugin(reference, plugins.options, **offered)
    loss, metrics = given if isinstance(given, tuple) and len(given) == 2 else (given, {})
    if not tf.is_tensor(loss) or loss.shape.rank > 1 or not isinstance(metrics, Mapping):
        got = f"a loss of shape {loss.shape}" if tf.is_tensor(loss) else type(loss).__name__
        raise InputError(
            f"The objective {reference} gave {got}. Return a loss for each example, or that and a "
            "dict of metrics."
        )
    for name, metric in metrics.items():
        if name in _TAKEN or not (tf.is_tensor(metric) or isinstance(metric, GatheredMetric)):
            raise InputError(
                f"The objective {reference} cannot give the metric {name!r}. Each needs a name "
                "that the trainer does not use, and a tensor or a GatheredMetric."
            )
    return tf.cast(loss, tf.float32), dict(metrics)


def objective_metric_names(plugins: PluginsConfig, task: Task, num_classes: int) -> list[str]:
    """List the objective's metrics, by a call that also finds a broken one before training."""
    targets = tf.one_hot([0, 1], num_classes)
    return list(objective(targets - 0.5, targets, ModeKeys.EVAL, plugins, task)[1])
