"""Starts TensorFlow quietly, on the devices that a `SessionConfig` asks for."""

import contextlib
import functools
import gc
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING

from estimator_cls.config import SessionConfig
from estimator_cls.errors import InputError
from estimator_cls.estimator.devices.hardware import Gpu, choose_kernels, pick_gpus, select_gpus
from estimator_cls.estimator.distributed import worker_group
from estimator_cls.estimator.distributed.cluster import Task, task_from_environment

if TYPE_CHECKING:
    import tensorflow as tf

__all__ = ["distribution_strategy", "start_tensorflow"]

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def _muted_stderr() -> Iterator[None]:
    """Hide what TensorFlow's libraries log while they load, before any log level applies."""
    sys.stderr.flush()
    with tempfile.TemporaryFile() as captured:
        original = os.dup(2)
        os.dup2(captured.fileno(), 2)
        try:
            yield
        except ImportError:
            captured.seek(0)
            os.write(original, captured.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)


@contextlib.contextmanager
def _without_gc() -> Iterator[None]:
    """Pause the garbage collector, which would keep rescanning the import's million objects."""
    if "tensorflow" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _report_no_gpu(config: SessionConfig, chosen: list[Gpu] | None) -> None:
    problem = (
        "TensorFlow cannot use this machine's GPU (pip install 'estimator-cls[cuda]')"
        if chosen
        else "No GPU was found"
    )
    if config.require_gpu:
        reason = "--gpu none hides every GPU" if config.gpu == "none" else problem
        raise InputError(f"{reason}, and --require_gpu is set.")
    if chosen or config.gpu not in (None, "none"):
        _log.warning("%s; using the CPU.", problem)


def _configure(
    config: SessionConfig, gpus: list["tf.config.PhysicalDevice"], chosen: list[Gpu] | None
) -> None:
    import tensorflow as tf

    tf.config.set_visible_devices(gpus, "GPU")
    for position, gpu in enumerate(gpus):
        if config.memory_fraction is None:
            tf.config.experimental.set_memory_growth(gpu, config.memory_growth)
            continue
        total = chosen[position].memory_mb if chosen else None
        if total is None:
            raise InputError(
                "session.memory_fraction needs nvidia-smi to report the GPU's memory. "
                "Leave it null and use session.memory_growth."
            )
        limit = tf.config.LogicalDeviceConfiguration(int(total * config.memory_fraction))
        tf.config.set_logical_device_configuration(gpu, [limit])
    if config.logical_cpus > 1:
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0],
            [tf.config.LogicalDeviceConfiguration()] * config.logical_cpus,
        )
    if config.intra_op_threads:
        tf.config.threading.set_intra_op_parallelism_threads(config.intra_op_threads)
    if config.inter_op_threads:
        tf.config.threading.set_inter_op_parallelism_threads(config.inter_op_threads)


def _join(task: Task, config: SessionConfig) -> None:
    if len(task.members) == 1 or task.is_evaluator:
        worker_group.set_current_group(worker_group.WorkerGroup(task, config))
    elif worker_group.current_group().task != task:
        from estimator_cls.estimator.distributed.collective import CollectiveGroup

        worker_group.set_current_group(CollectiveGroup(task, config))


def start_tensorflow(
    config: SessionConfig | None = None, *, convolutions: bool = True, cluster: bool = False
) -> None:
    """Import and configure TensorFlow. Call it before anything else imports TensorFlow.

    It also turns TF32 off, so that a GPU's float32 answers are those of a CPU.

    Args:
        config: The GPUs, memory and threads. The default takes the first GPU, if there is one.
        convolutions: False promises a model without any, which allows faster kernels on some CPUs.
        cluster: Take the place in a training job that `TF_CONFIG` gives this process.

    Raises:
        InputError: A GPU that was asked for is missing, or `TF_CONFIG` is wrong.
    """
    config = config or SessionConfig()
    task = task_from_environment() if cluster else None
    chosen = select_gpus(config.gpu)
    # A user who sets a log level wants to see TensorFlow's messages.
    quiet = os.environ.setdefault(
        "TF_CPP_MIN_LOG_LEVEL", "0" if config.log_device_placement else "3"
    )
    choose_kernels(convolutions)
    os.environ["KERAS_BACKEND"] = "tensorflow"
    with _muted_stderr() if quiet == "3" else contextlib.nullcontext():
        with _without_gc():
            import tensorflow as tf

        gpus = tf.config.list_physical_devices("GPU")
        if not chosen:
            request = "none" if chosen == [] else config.gpu
            gpus = [gpus[index] for index in pick_gpus(request, len(gpus))]
        try:
            _configure(config, gpus, chosen)
            too_late = False
        except RuntimeError:  # It is worth a warning only if something was asked for.
            too_late = bool(config.model_dump(exclude_defaults=True, exclude={"gpu"}) or gpus)
        tf.config.set_soft_device_placement(config.allow_soft_placement)
        if config.log_device_placement:  # The runtime reads it once, as it creates the devices.
            tf.debugging.set_log_device_placement(True)
        if task:
            _join(task, config)
        tf.config.list_logical_devices()  # Creates the devices, which logs as well.
    if quiet == "3":
        tf.get_logger().setLevel(logging.ERROR)
    # Features, heat maps and served answers are computed outside the core's `without_tf32`.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    if config.deterministic:
        tf.config.experimental.enable_op_determinism()
    if config.xla:
        tf.config.optimizer.set_jit("autoclustering")
    if task and len(task.members) > 1 and not task.is_evaluator:
        _log.warning(
            "TensorFlow opens the port of %s on every interface, without authentication. Keep it "
            "behind a firewall.",
            task.describe(worker_group.current_group().rank),
        )
    if too_late:
        _log.warning("TensorFlow is already running, so its device and thread settings stay.")
    if not gpus:
        _report_no_gpu(config, chosen)


@functools.cache
def _mirrored(*devices: str) -> "tf.distribute.Strategy":
    """Make the mirrored strategy, once: a second would reuse the collective keys and fail."""
    import tensorflow as tf

    hidden = os.environ.pop("TF_CONFIG", None)  # It would spread over the tasks listed there.
    try:
        return tf.distribute.MirroredStrategy(list(devices))
    finally:
        if hidden is not None:
            os.environ["TF_CONFIG"] = hidden


def distribution_strategy(config: SessionConfig | None = None) -> "tf.distribute.Strategy | None":
    """The strategy for the devices that TensorFlow was started on. One CPU needs none."""
    import tensorflow as tf

    group = worker_group.current_group()
    if group.strategy:
        return group.strategy
    config = config or group.session
    gpus = tf.config.list_logical_devices("GPU")
    devices = gpus or tf.config.list_logical_devices("CPU")[: config.logical_cpus]
    if len(devices) > 1:
        return _mirrored(*(device.name for device in devices))
    return _one_device(gpus[0].name) if gpus else None


@functools.cache
def _one_device(name: str) -> "tf.distribute.Strategy":
    """Make the strategy once: a network that was loaded under one cannot train under another.

    Unlike no strategy, it prefetches batches to the device.
    """
    import tensorflow as tf

    return tf.distribute.OneDeviceStrategy(name)
