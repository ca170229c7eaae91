"""Fills every setting that was left null, from the preset, the data and the device."""

import logging
from pathlib import Path

from estimator_cls.config import Config, ExportConfig, load_config
from estimator_cls.config.presets import PRESETS
from estimator_cls.data.spec import ImageSpec
from estimator_cls.errors import InputError, did_you_mean
from estimator_cls.estimator.checkpoints import run_folder_of
from estimator_cls.models.catalogue import cannot_simulate, has_convolutions
from estimator_cls.models.networks import Network, network_of
from estimator_cls.pipeline.choices import Choices
from estimator_cls.pipeline.facts import DataFacts, DeviceFacts
from estimator_cls.pipeline.stage_planning import StagePlanner

__all__ = ["Recipe", "has_learnt_ranges", "needs_convolutions"]

_log = logging.getLogger(__name__)
# GFLOP in one pass over the training images. Less takes a few seconds in any precision.
_WORTH_MIXED_PRECISION = 500
# From here on, a small network learns small images as well as a large one that enlarges them.
_ENOUGH_FROM_SCRATCH = 5000
# What a warm start takes from an earlier run's config, unless this one states it.
_INHERITED = ("network", "image_size", "head", "pixel_mean", "pixel_std", "batch_norm_epsilon")


def _learns_from_scratch(data: DataFacts) -> bool:
    return data.small and data.train_count >= _ENOUGH_FROM_SCRATCH


def needs_convolutions(config: Config, data: DataFacts) -> bool:
    """Whether the recipe's network may have any. It must be known before TensorFlow starts."""
    if config.model.network or config.plugins.architecture or config.train.warm_start.path:
        return has_convolutions(config.model.network)
    return _learns_from_scratch(data)


def has_learnt_ranges(config: Config, file_format: str, export: ExportConfig) -> bool:
    """Whether a run of `config` has simulated the file that `export` asks for."""
    return config.train.quant and file_format == "tflite" and export.quantize == "int8"


class Recipe(Choices):
    def __init__(
        self, config: Config, data: DataFacts, device: DeviceFacts, resuming: bool = False
    ) -> None:
        super().__init__(config)
        self._data, self._device = data, device
        self._preset = PRESETS[config.train.preset]
        self._check_consistency()
        self._prepare_quantization()
        if not resuming:
            self._follow_warm_start()
        self._choose_network()
        start = config.train.warm_start.path
        earlier = config.project.model_dir if resuming else start and run_folder_of(start)
        self.network: Network = network_of(self.config, earlier)
        if config.train.quant and self.network.transformer:
            raise cannot_simulate(self.network.name, "it is a transformer")
        self._choose_weights()
        self.force("data.multi_label", data.multi_label)
        self._choose_input()
        self._choose_precision()
        self._choose_monitor()
        self.choose("model.dropout", 0.0 if self.config.model.pretrained else 0.1)
        StagePlanner(self, self.network, self._gflops_per_image(), data, device).plan()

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
        self.force("train.precision", "float32")
        self.force("export.exporters", [*self.config.export.exporters, "tflite"])
        self.choose("export.quantize", "int8")
        if train.trainable == ("auto",):  # A `head` stage would see no rounding.
            self.force("train.trainable", "all")
        if train.warm_start.path:
            self.choose("train.learning_rate", 1e-4, "the warm start only has to adapt to int8")
        elif not self.config.plugins.architecture:
            self.choose("model.network", "resnet18", "int8 is simulated for convolutions")

    def _follow_warm_start(self) -> None:
        path = self.config.train.warm_start.path
        if path and not (path.exists() or Path(f"{path}.index").exists()):
            raise InputError(f"There is no {path} to warm-start from. Check the path.")
        if not (run := path and run_folder_of(path)) or self.config.plugins.architecture:
            return
        earlier = load_config(run / "config.yaml")
        if self.config.model.network in (None, earlier.model.network):
            for name in _INHERITED:
                if (value := getattr(earlier.model, name)) is not None:
                    shown = name in ("network", "image_size")
                    self.choose(f"model.{name}", value, "as in the warm start" if shown else "")
            if earlier.plugins.architecture and not self.config.model.network:
                self.force("plugins.architecture", earlier.plugins.architecture)
                self.force("plugins.options", earlier.plugins.options | self.config.plugins.options)

    def _choose_weights(self) -> None:
        network, model = self.network, self.config.model
        given = bool(model.weights or self.config.train.warm_start.path)
        if network.kind != "plugin":
            self.force("model.network", network.name)
        if network.kind == "small_cnn" and not given:
            self.force("model.pretrained", False)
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

    def _choose_input(self) -> None:
        network, data = self.network, self._data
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
        self.image_spec = ImageSpec.from_config(
            self.config.data,
            size,
            crop_fraction=network.crop_fraction,
            resize_method=network.resize_method,
        )
        self.force("data.crop_fraction", self.image_spec.crop_fraction)
        self.force("data.resize_method", self.image_spec.resize_method)

    def _choose_monitor(self) -> None:
        metrics = [*(["map"] if self._data.multi_label else []), "accuracy", "loss"]
        metrics += ["precision", "recall", "f1"] if self._data.multi_label else []
        if self.config.plugins.objective:
            from estimator_cls.models.objectives import objective_metric_names

            data = self._data
            metrics += objective_metric_names(self.config, data.multi_label, data.num_classes)
        self.choose("train.monitor", metrics[0])
        if (monitor := self.config.train.monitor or "") not in metrics:
            raise InputError(
                f"train.monitor cannot be {monitor!r}: the metrics for this data are "
                f"{', '.join(metrics)}.{did_you_mean(monitor, metrics)}"
            )

    def _choose_precision(self) -> None:
        device = self._device
        if self._gflops_per_image() * self._data.train_count >= _WORTH_MIXED_PRECISION:
            if device.gpus:
                self.choose("train.precision", "float16", "GPUs are faster in mixed precision")
            elif device.cpu_bfloat16:
                self.choose("train.precision", "bfloat16", "this CPU has instructions for it")
        self.choose("train.precision", "float32")
        native = {"float32", *(["bfloat16"] if device.cpu_bfloat16 else [])}
        if not device.gpus and (precision := self.config.train.precision) not in native:
            _log.warning("%s is slow on this CPU. Use --set train.precision=float32.", precision)

    def _gflops_per_image(self) -> float:
        return self.network.gflops_at((self.image_spec.height, self.image_spec.width))
