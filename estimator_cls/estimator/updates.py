"""One replica's part of a training step: its gradients, and their sum's way into the optimizer."""

from collections.abc import Callable

import keras
import tensorflow as tf

from estimator_cls.compat.keras_internals import skip_gradient_sum
from estimator_cls.estimator.contract import EstimatorSpec, Nest
from estimator_cls.estimator.loss_scaling import scales_loss
from estimator_cls.estimator.store import Store

__all__ = ["apply_gradients", "batch_size", "replica_gradients"]

# By the position of their variable in the spec.
_Gradients = dict[int, tf.Tensor | tf.IndexedSlices]
# With the step's results by name.
_Sums = tuple[_Gradients, dict[str, tf.Tensor]]


def batch_size(batch: Nest) -> tf.Tensor:
    """Trace the number of examples in a batch, as a float."""
    return tf.cast(tf.shape(tf.nest.flatten(batch)[0])[0], tf.float32)


def _zero_unless(condition: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    if isinstance(gradient, tf.IndexedSlices):
        return gradient  # It has no rows then.
    return tf.where(condition, gradient, tf.zeros((), gradient.dtype))


def _by_position(gradients: list[tf.Tensor | None]) -> _Gradients:
    return {at: gradient for at, gradient in enumerate(gradients) if gradient is not None}


def replica_gradients(
    model: Callable[[Nest], EstimatorSpec],
    share: Nest,
    examples: tf.Tensor,
    parts: int,
    store: Store,
) -> tuple[EstimatorSpec, _Gradients, dict[str, tf.Tensor]]:
    """Trace a replica's gradients and results, passing `share` through the model in `parts`.

    They are weighted by the share's part of all `examples`, so that the replicas' values add up.
    """
    replicas = tf.distribute.get_replica_context().num_replicas_in_sync
    size = tf.nest.flatten(share)[0].shape[:1].num_elements()
    may_be_empty = replicas > 1 and (size is None or size < parts)

    def of(batch: Nest) -> tuple[EstimatorSpec, _Sums]:
        weight = batch_size(batch) / examples
        with tf.GradientTape(persistent=True) as tape:
            spec = model(batch)
            loss = spec.loss * tf.cast(weight, spec.loss.dtype)
        variables = list(spec.trainable_variables)
        if scales_loss(spec.optimizer) and not spec.optimizer.built:
            # Unbuilt, it would trace its first scale as a constant. It is built on the variables
            # that the loss reaches, which only a backward pass tells; that one is never run.
            _build(spec, _by_position(tape.gradient(loss, variables)), store)
        gradients = tape.gradient(loss, variables, spec.optimizer.scale_loss(tf.ones_like(loss)))
        if may_be_empty:  # The mean of nothing is NaN, which a weight of 0 does not cancel.
            gradients = [None if g is None else _zero_unless(weight > 0, g) for g in gradients]
        results = {
            name: tf.math.multiply_no_nan(tf.cast(value, tf.float32), weight)
            for name, value in {"loss": spec.loss, **spec.training_metrics}.items()
        }
        return spec, (_by_position(gradients), results)

    if parts == 1:
        spec, sums = of(share)
        return spec, *sums

    def of_part(index: tf.Tensor) -> tuple[EstimatorSpec, _Sums]:
        spec, sums = of(tf.nest.map_structure(lambda tensor: tensor[index::parts], share))
        return spec, tf.nest.map_structure(tf.convert_to_tensor, sums)

    def add_part(index: tf.Tensor, sums: _Sums) -> tuple[tf.Tensor, _Sums]:
        # A part waits for the one before, or all their activations would be in memory at once.
        with tf.control_dependencies(tf.nest.flatten(sums)):
            return index + 1, tf.nest.map_structure(tf.add, sums, of_part(index)[1])

    spec, sums = of_part(0)
    if replicas > 1:
        for index in range(1, parts):  # Replicas cannot meet inside a graph's loop.
            _, sums = add_part(index, sums)
    else:
        filled = tf.minimum(parts, tf.cast(batch_size(share), tf.int32))
        _, sums = tf.while_loop(
            lambda index, _: index < filled, add_part, (1, sums), parallel_iterations=1
        )
    return spec, *sums


def _build(spec: EstimatorSpec, gradients: _Gradients, store: Store) -> list[keras.Variable]:
    """Build the optimizer, if need be, on the variables that have `gradients`, and return those."""
    optimizer = spec.optimizer
    if not any(optimizer is item for item in store.objects.values()):
        raise ValueError(
            "The optimizer would not be checkpointed. Make it with "
            "get_or_create('optimizer', lambda: keras.optimizers.Adam())."
        )
    stored = {id(variable) for variable in store.variables()}
    if strays := [v.name for v in spec.trainable_variables if id(v) not in stored]:
        raise ValueError(
            f"The variable {strays[0]} would not be checkpointed. Make its model with "
            "get_or_create('network', build_network)."
        )
    if not gradients:
        raise ValueError("The loss does not depend on any of the trainable_variables.")
    variables = [spec.trainable_variables[at] for at in gradients]
    if not optimizer.built:
        store.eagerly(lambda: optimizer.build(variables))
    return variables


def apply_gradients(spec: EstimatorSpec, gradients: _Gradients, store: Store) -> tf.Tensor:
    """Apply them, and return how many updates the optimizer had made before."""
    optimizer, variables = spec.optimizer, _build(spec, gradients, store)
    updates_before = tf.identity(optimizer.iterations)
    optimizer.apply(_summed_over_replicas(list(gradients.values()), optimizer), variables)
    return updates_before


def _summed_over_replicas(
    gradients: list[tf.Tensor], optimizer: keras.Optimizer
) -> list[tf.Tensor]:
    """Sum the gradients over the replicas. Keras would clip first, which changes the maths."""
    replica = tf.distribute.get_replica_context()
    if replica.num_replicas_in_sync == 1:
        return gradients
    skip_gradient_sum(optimizer)
    return list(replica.all_reduce(tf.distribute.ReduceOp.SUM, gradients))
