"""Fills every setting that was left null, from the preset, the data and the device."""

import functools
import logging
from pathlib import Path

import pydantic

from estimator_cls.config import Config
from estimator_cls.config.presets import PRESETS
from estimator_cls.config.section import Section
from estimator_cls.data.spec import ImageSpec
from estimator_cls.errors import InputError, did_you_mean
from estimator_cls.metrics.registry import headline_metric, tracked_metrics
from estimator_cls.models.networks.catalogue import Network, cannot_simulate, has_convolutions
from estimator_cls.models.networks.lookup import network_of
from estimator_cls.models.recipe import ModelSpec
from estimator_cls.runs.folder import RunFolder
from estimator_cls.training.plan import Plan, plan_stages
from estimator_cls.training.stage_choices import StageChooser
from estimator_cls.training.stats import DatasetStats, DeviceStats

__all__ = ["PlanBuilder", "needs_convolutions"]

_log = logging.getLogger(__name__)
# GFLOP in one pass over the training images. Less takes a few seconds in any precision.
_WORTH_MIXED_PRECISION = 500
# From here on, a small network learns small images as well as a large one that enlarges them.
_ENOUGH_FROM_SCRATCH = 5000
# What a warm start takes from an earlier run's config, unless this one states it.
_INHERITED = ("network", "image_size", "head", "pixel_mean", "pixel_std", "batch_norm_epsilon")


def _learns_from_scratch(data: DatasetStats) -> bool:
    return data.small and data.train_count >= _ENOUGH_FROM_SCRATCH


def needs_convolutions(config: Config, data: DatasetStats) -> bool:
    """Whether the plan's network may have any. It must be known before TensorFlow starts."""
    if config.model.network or config.plugins.architecture or config.train.warm_start.path:
        return has_convolutions(config.model.network)
    return _learns_from_scratch(data)


class PlanBuilder:
    """Makes the `Plan` for some data and devices. A `run` that has started keeps its network."""

    def __init__(
        self, config: Config, data: DatasetStats, device: DeviceStats, run: RunFolder | None = None
    ) -> None:
        self.config = config.model_copy(deep=True)
        self._data, self._device = data, device
        self._resumed = run if run and run.started else None
        self._preset = PRESETS[config.train.preset]
        self._reasons: list[str] = []

    def build(self) -> Plan:
        """Make every choice. Raise `InputError` for settings that contradict each other."""
        config, data = self.config, self._data
        self._check_consistency()
        self._prepare_quantization()
        earlier = self._resumed or self._follow_warm_start()
        self._choose_network()
        network = network_of(config, earlier)
        if config.train.quant and network.transformer:
            raise cannot_simulate(network.name, "it is a transformer")
        self._choose_weights(network)
        config.data.multi_label = data.multi_label
        gflops = network.gflops_at(self._choose_input(network))
        self._choose_precision(gflops)
        monitor = self._choose_monitor()
        self.choose("model.dropout", 0.0 if config.model.pretrained else 0.1)
        StageChooser(config, self.choose, network, gflops, data, self._device).choose_all()
        model = ModelSpec.from_config(config, network, data.class_names)
        stages = plan_stages(config, data.train_count)
        return Plan(model, stages, monitor, config, tuple(self._reasons))

    def choose(self, key: str, value: object, reason: str = "") -> None:
        """Fill in a setting, unless the user or an earlier choice has. A `reason` is shown."""
        *path, name = key.split(".")
        section: Section = functools.reduce(getattr, path, self.config)
        if name in section.model_fields_set and getattr(section, name) is not None:
            return
        shown = "x".join(map(str, value)) if isinstance(value, tuple) else value
        try:
            setattr(section, name, value)
        except pydantic.ValidationError as error:
            raise InputError(f"{key} cannot be {shown} ({reason}). Set it yourself.") from error
        if reason:
            self._reasons.append(f"{key} = {shown}: {reason}")

    def _check_consistency(self) -> None:
        train, names = self.config.train, self.config.train.trainable
        if train.optimizer.name and self.config.plugins.optimizer:
            raise InputError("Both train.optimizer.name and plugins.optimizer are set. Keep one.")
        if train.warm_start.restore_moving_averages and not (
            train.moving_average_decay and train.warm_start.path
        ):
            raise InputError(
                "train.warm_start.restore_moving_averages has nothing to work on. Set "
                "train.warm_start.path and train.moving_average_decay too."
            )
        if len(names) > 1 and (keyword := {"auto", "all"} & set(names)):
            raise InputError(f"--trainable {keyword.pop()} cannot be listed with other names.")

    def _prepare_quantization(self) -> None:
        train = self.config.train
        if not train.quant:
            return
        if train.precision not in (None, "float32"):
            raise InputError(f"train.quant cannot run in {train.precision}. Drop train.precision.")
        if self._device.gpus and self.config.session.deterministic:
            raise InputError(
                "train.quant has no deterministic GPU kernels. Drop session.deterministic, or "
                "use --gpu none."
            )
        train.precision = "float32"
        self.config.export.exporters += ("tflite",)
        self.choose("export.quantize", "int8")
        if train.trainable == ("auto",):  # A `head` stage would see no rounding.
            train.trainable = ("all",)
        if train.warm_start.path:
            self.choose("train.learning_rate", 1e-4, "the warm start only has to adapt to int8")
        elif not self.config.plugins.architecture:
            self.choose("model.network", "resnet18", "int8 is simulated for convolutions")

    def _follow_warm_start(self) -> RunFolder | None:
        """Take the network from the run that is warm-started from, if any, and return that run."""
        path = self.config.train.warm_start.path
        if path and not (path.exists() or Path(f"{path}.index").exists()):
            raise InputError(f"There is no {path} to warm-start from. Check the path.")
        if not path or not (run := RunFolder.containing(path)) or self.config.plugins.architecture:
            return None
        earlier, plugins = run.read_config(), self.config.plugins
        if self.config.model.network in (None, earlier.model.network):
            for name in _INHERITED:
                if (value := getattr(earlier.model, name)) is not None:
                    shown = name in ("network", "image_size")
                    self.choose(f"model.{name}", value, "as in the warm start" if shown else "")
            if earlier.plugins.architecture and not self.config.model.network:
                plugins.architecture = earlier.plugins.architecture
                plugins.options = earlier.plugins.options | plugins.options
        return run

    def _choose_weights(self, network: Network) -> None:
        model = self.config.model
        given = bool(model.weights or self.config.train.warm_start.path)
        if network.kind != "plugin":
            model.network = network.name
        if network.kind == "small_cnn" and not given:
            model.pretrained = False
        self.choose("model.pretrained", given or not network.users_own)
        if model.weights and not self.config.model.pretrained:
            raise InputError("model.weights is set, but model.pretrained is false. Drop one.")
        if not network.users_own:
            self.choose("model.batch_norm_momentum", 0.9)

    def _choose_network(self) -> None:
        if self.config.plugins.architecture:
            return
        data = self._data
        thorough = self._device.gpus or self.config.train.preset == "accurate"
        if _learns_from_scratch(data) and not thorough:
            reason = f"{data.train_count:,} small images are enough to learn from scratch"
            self.choose("model.network", "small_cnn", reason)
        else:
            self.choose("model.network", "dinov2_small", "its frozen features need few examples")

    def _choose_input(self, network: Network) -> tuple[int, int]:
        data = self._data
        if network.kind == "small_cnn":
            size = (max(data.size[0], 4), max(data.size[1], 4)) if data.small else (64, 64)
            reason = "the images' own size" if data.small else "all that small_cnn can use"
        elif network.name == "dinov2_small":
            gpu = self._device.gpus
            side = self._preset.gpu_image_size if gpu else self._preset.cpu_image_size
            size = (112, 112) if data.small else (side, side)
            reason = "the images are small" if data.small else f"for a {'GPU' if gpu else 'CPU'}"
        elif network.users_own:
            own = (max(data.size[0], 4), max(data.size[1], 4)) if data.small else (224, 224)
            size = network.only_size or own
            reason = "the model's own" if network.only_size else "the model does not say"
        else:
            size, reason = (network.image_size,) * 2, "the size that it was trained at"
        self.choose("model.image_size", size, reason)
        size = self.config.model.image_size or size
        network.check_size(size)
        if data.small:
            # Small images are often centred characters or icons, which crops and flips destroy.
            self.choose("data.crop_fraction", 1.0)
            self.choose("data.augment.crop_probability", 0.0, "small images are shifted instead")
            self.choose("data.augment.flip_horizontal", 0.0)
            self.choose("data.augment.shift_probability", 0.5)
        spec = ImageSpec.from_config(
            self.config.data,
            size,
            crop_fraction=network.crop_fraction,
            resize_method=network.resize_method,
        )
        self.choose("data.crop_fraction", spec.crop_fraction)
        self.choose("data.resize_method", spec.resize_method)
        return size

    def _choose_monitor(self) -> str:
        multi_label, classes = self._data.multi_label, len(self._data.class_names)
        metrics = [*tracked_metrics(multi_label), "loss"]
        if self.config.plugins.objective:
            from estimator_cls.models.objectives import objective_metric_names

            metrics += objective_metric_names(self.config.plugins, multi_label, classes)
        self.choose("train.monitor", headline_metric(multi_label))
        if (monitor := self.config.train.monitor or "") not in metrics:
            raise InputError(
                f"train.monitor cannot be {monitor!r}: the metrics for this data are "
                f"{', '.join(metrics)}.{did_you_mean(monitor, metrics)}"
            )
        return monitor

    def _choose_precision(self, gflops_per_image: float) -> None:
        device = self._device
        if gflops_per_image * self._data.train_count >= _WORTH_MIXED_PRECISION:
            if device.gpus:
                self.choose("train.precision", "float16", "GPUs are faster in mixed precision")
            elif device.cpu_bfloat16:
                self.choose("train.precision", "bfloat16", "this CPU has instructions for it")
        self.choose("train.precision", "float32")
        native = {"float32", *(["bfloat16"] if device.cpu_bfloat16 else [])}
        if not device.gpus and (precision := self.config.train.precision) not in native:
            _log.warning("%s is slow on this CPU. Use --set train.precision=float32.", precision)
