"""Control over `MultiWorkerMirroredStrategy` that its public interface does not give."""

import tensorflow as tf
from tensorflow.python.distribute.collective_all_reduce_strategy import CollectiveAllReduceExtended
from tensorflow.python.eager.context import context

__all__ = ["abort_collectives", "pad_ended_inputs", "prepare_collectives", "probe_peer"]


def prepare_collectives(cpu_devices: int) -> None:
    """Turn off TensorFlow's two watchers of peers, and give each worker `cpu_devices` replicas.

    The watchers abort the process, or wait for ever at the start. And left alone, the strategy
    takes one CPU device however many there are. Call this before the strategy is made.
    """
    context().configure_coordination_service(service_type="")
    CollectiveAllReduceExtended._enable_check_health = False
    if cpu_devices > 1:
        CollectiveAllReduceExtended._initialize_local_devices = lambda _, __, worker: (
            tuple(f"{worker}/device:CPU:{number}" for number in range(cpu_devices)),
            "CPU",
        )


def probe_peer(task: str, seconds: float) -> tf.errors.OpError | None:
    """Ping another task. Return the error if it does not answer within `seconds`."""
    try:
        context().check_collective_ops_peer_health(task, int(seconds * 1000))
    except tf.errors.OpError as error:
        return error
    return None


def abort_collectives(message: str) -> None:
    """Fail every exchange that is waiting for a peer, which would otherwise never return."""
    context().abort_collective_ops(tf.errors.UNAVAILABLE, message)


def pad_ended_inputs(strategy: tf.distribute.Strategy, enabled: bool) -> None:
    """Choose whether a worker whose input has ended gets empty batches, at a round trip a step."""
    strategy.extended.experimental_enable_get_next_as_optional = enabled
