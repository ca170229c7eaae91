"""The loss of some logits: cross-entropy, or the user's objective with its metrics."""

from collections.abc import Mapping

import tensorflow as tf

from estimator_cls.config import PluginsConfig
from estimator_cls.errors import InputError
from estimator_cls.estimator.contract import GatheredMetric, ModeKeys
from estimator_cls.metrics.registry import METRICS
from estimator_cls.plugins import call_plugin

__all__ = ["cross_entropy", "objective", "objective_metric_names", "smoothed"]

_TAKEN = {"loss", *METRICS, "global_step", "step", "split"}


def smoothed(targets: tf.Tensor, share: float, multi_label: bool) -> tf.Tensor:
    """Spread a `share` of each target evenly over the outcomes."""
    outcomes = 2 if multi_label else targets.shape[1]
    return targets * (1 - share) + share / outcomes if share else targets


def cross_entropy(logits: tf.Tensor, targets: tf.Tensor, multi_label: bool) -> tf.Tensor:
    """Trace each example's loss against targets that may be soft."""
    if multi_label:
        return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(targets, logits), axis=1)
    return -tf.reduce_sum(targets * tf.nn.log_softmax(logits), axis=1)


def objective(
    logits: tf.Tensor, targets: tf.Tensor, mode: ModeKeys, plugins: PluginsConfig, multi_label: bool
) -> tuple[tf.Tensor, dict[str, tf.Tensor | GatheredMetric]]:
    """Trace each example's loss, or their mean, and any metrics by name."""
    if not (reference := plugins.objective):
        return cross_entropy(logits, targets, multi_label), {}
    offered = {"logits": logits, "targets": targets, "mode": mode, "multi_label": multi_label}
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


def objective_metric_names(
    plugins: PluginsConfig, multi_label: bool, num_classes: int
) -> list[str]:
    """List the objective's metrics, by a call that also finds a broken one before training."""
    targets = tf.one_hot([0, 1], num_classes)
    return list(objective(targets - 0.5, targets, ModeKeys.EVAL, plugins, multi_label)[1])
