"""Fills every setting that was left null, from the preset, the data and the device."""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path

import pydantic

from estimator_cls.backbones.catalogue import Network, cannot_simulate, has_convolutions
from estimator_cls.backbones.lookup import network_of
from estimator_cls.config import Config
from estimator_cls.config.decision import TARGET_KEYS, USUAL_UNKNOWN_RATE
from estimator_cls.config.loading import flatten, shown_setting
from estimator_cls.config.presets import PRESETS, whole_image_settings
from estimator_cls.config.section import Section
from estimator_cls.data.images.spec import ImageSpec
from estimator_cls.data.layout import some
from estimator_cls.errors import InputError
from estimator_cls.estimator.distributed.worker_group import current_group
from estimator_cls.metrics.operating_points import RateTarget, rate_targets
from estimator_cls.metrics.registry import (
    METRICS,
    TARGET_METRICS,
    check_metric_name,
    headline_metric,
    metric_class,
)
from estimator_cls.models.spec import ModelSpec, Readout
from estimator_cls.recipe.evidence import Evidence
from estimator_cls.recipe.plan import (
    Plan,
    fitted_by_hand,
    plan_stages,
    stage_names,
    tuned_by_hand,
)
from estimator_cls.recipe.stage_choices import StageChooser
from estimator_cls.recipe.stats import DatasetStats, DeviceStats
from estimator_cls.runs.folder import RunFolder, previous_run
from estimator_cls.runs.manifest import read_manifest
from estimator_cls.runs.model_paths import find_export

__all__ = ["PlanBuilder", "needs_convolutions"]

_log = logging.getLogger(__name__)
# GFLOP in one pass over the training images. Less takes a few seconds in any precision.
_WORTH_MIXED_PRECISION = 500
# What a warm start takes from an earlier run's config, unless this one states it.
_INHERITED = (
    *("network", "image_size", "head", "pooled_blocks", "pooling"),
    *("pixel_mean", "pixel_std", "batch_norm_epsilon"),
)
# DINOv2's smallest useful input, and the largest images that lose next to nothing in it.
_CHEAP_SIDE, _FITS_CHEAP_SIDE = 112, 128
# A closed form holds all its images' features, and costs the cube of their number.
_MOST_SOLVED_IMAGES, _MOST_SOLVED_FLOATS = 4000, 2**26

_NOT_FOR_A_MODEL_FN = (
    *(f"model.{key}" for key in ("network", "weights", "head", "pool", "auxiliary", "pixel_")),
    *(f"plugins.{key}" for key in ("architecture", "objective", "optimizer")),
    *(f"train.{key}" for key in ("trainable", "warm_start.path", "teacher", "folds", "quant")),
    *(f"train.{key}" for key in ("optimizer.", "schedule.", "moving_average_decay", "ridge_")),
    *(f"train.{key}" for key in ("label_smoothing", "weight_decay")),
)


def _learns_from_scratch(config: Config, data: DatasetStats) -> bool:
    return data.simple or (data.small_and_many and config.train.preset == "fast")


def needs_convolutions(config: Config, data: DatasetStats) -> bool:
    """Whether the plan's network may have any. It must be known before TensorFlow starts."""
    train = config.train
    if (
        config.model.network
        or config.plugins.architecture
        or config.plugins.model_fn
        or train.warm_start.path
        or train.teacher
    ):
        return has_convolutions(config.model.network)
    return _learns_from_scratch(config, data)


class PlanBuilder:
    """Makes the `Plan` for some data and devices. A `run` that has started keeps its choices.

    `evidence` is what was measured for an earlier plan's `trial_sizes`.
    """

    def __init__(
        self,
        config: Config,
        data: DatasetStats,
        device: DeviceStats,
        run: RunFolder | None = None,
        evidence: Evidence | None = None,
    ) -> None:
        self.config = config.model_copy(deep=True)
        self._data, self._device, self._evidence = data, device, evidence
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
        if not self._resumed:
            self._choose_conversion(earlier or previous_run(config))
        sizes = self._choose_input(network)
        gflops = network.gflops_at(config.model.image_size or sizes[-1])
        measures = self._can_measure(network)
        self._choose_precision(network.gflops_at(sizes[-1]))
        monitor = self._choose_monitor(self._choose_decision())
        self.choose("model.dropout", 0.0 if config.model.pretrained else 0.1)
        self._choose_readout(network, measures)
        chooser = StageChooser(config, self.choose, network, gflops, data, self._device)
        chooser.choose_all(self._evidence)
        if not measures:
            self._choose_learning_from_val()
        model = ModelSpec.from_config(config, network, data.class_names)
        stages = plan_stages(config, data.train_count)
        return Plan(model, stages, monitor, config, tuple(self._reasons), sizes if measures else ())

    def choose(self, key: str, value: object, reason: str = "") -> None:
        """Fill in a setting, unless the user or an earlier choice has. A `reason` is shown."""
        *path, name = key.split(".")
        section: Section = functools.reduce(getattr, path, self.config)
        if name in section.model_fields_set and getattr(section, name) is not None:
            return
        shown = shown_setting(key, value)
        try:
            setattr(section, name, value)
        except pydantic.ValidationError as error:
            raise InputError(f"{key} cannot be {shown} ({reason}). Set it yourself.") from error
        if reason:
            self._reasons.append(f"{key} = {shown}: {reason}")

    def _check_consistency(self) -> None:
        train, names = self.config.train, self.config.train.trainable
        if self.config.plugins.model_fn:
            self._check_own_model_fn()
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

    def _check_own_model_fn(self) -> None:
        usual = flatten(Config())
        for key, value in flatten(self.config).items():
            if key.startswith(_NOT_FOR_A_MODEL_FN) and value != usual[key]:
                raise InputError(f"{key} is for our own model_fn. Drop it, or do that in yours.")
        self.choose("train.precision", "float32")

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
        if self.config.plugins.architecture or self.config.plugins.model_fn:
            return
        data = self._data
        thorough = self._device.gpus or self.config.train.preset == "accurate"
        if self.config.train.teacher:
            self.choose("model.network", "resnet18_stage3", "a student of 3 MB in 8 bits")
        elif _learns_from_scratch(self.config, data) and not thorough:
            reason = f"{data.train_count:,} small images are enough to learn from scratch"
            reason += ": a linear model on their pixels gets most right" if data.simple else ""
            self.choose("model.network", "small_cnn", reason)
        else:
            self.choose("model.network", "dinov2_small", "its frozen features need few examples")

    def _choose_conversion(self, earlier: RunFolder | None) -> None:
        """Take the range and bands of a run that this one follows, or else the data's."""
        before = earlier.read_config().data if earlier else None
        for name, value in self._data.conversion._asdict().items():
            if inherited := getattr(before, name, None):
                self.choose(f"data.{name}", inherited, "as in the earlier run")
            elif value:
                self.choose(f"data.{name}", value)

    def _choose_input(self, network: Network) -> tuple[tuple[int, int], ...]:
        """Choose the size and the framing. Return the sizes that are worth measuring at."""
        data, stated, cheap = self._data, self.config.model.image_size, (_CHEAP_SIDE,) * 2
        tries_cheap = False
        if network.kind == "small_cnn":
            size = (max(data.size[0], 4), max(data.size[1], 4)) if data.small else (64, 64)
            reason = "the images' own size" if data.small else "all that small_cnn can use"
        elif network.name == "dinov2_small":
            gpu = self._device.gpus
            size = (self._preset.gpu_image_size if gpu else self._preset.cpu_image_size,) * 2
            reason = f"for a {'GPU' if gpu else 'CPU'}"
            seconds = network.gflops_at(size) * data.train_count / self._device.gflops
            if data.small and seconds > self._preset.seconds:
                size, reason = cheap, "the images are small, and many"
            tries_cheap = not (stated or gpu or size == cheap or max(data.size) > _FITS_CHEAP_SIDE)
        elif network.users_own:
            own = (max(data.size[0], 4), max(data.size[1], 4)) if data.small else (224, 224)
            size = network.only_size or own
            reason = "the model's own" if network.only_size else "the model does not say"
        else:
            size, reason = (network.image_size,) * 2, "the size that it was trained at"
        teacher = None if self._resumed else self.config.train.teacher
        if teacher and not (network.transformer or network.users_own):
            theirs = read_manifest(find_export(teacher)).info["image_size"]
            if network.smallest_side <= min(theirs) and max(theirs) < max(size):
                size, reason = (theirs[0], theirs[1]), "as its teacher's"
        sizes = (cheap, size) if tries_cheap else (stated or size,)
        if self._evidence and self._evidence.why_size:
            size, reason = self._evidence.image_size, self._evidence.why_size
        self.choose("model.image_size", size, reason)
        size = stated or size
        network.check_size(size)
        framing = whole_image_settings(self.config.data)
        if data.small:
            # Small images are often characters or icons, which crops and flips destroy.
            self.choose("data.augment.crop_probability", 0.0)
            self.choose("data.augment.flip_horizontal", 0.0)
        if data.small and not self.config.model.pretrained:
            self.choose("data.augment.zoom_out_probability", 0.0)
            self.choose("data.augment.shift_probability", 0.5, "it costs small images no detail")
        for key, value in framing.items():
            self.choose(key, value)
        spec = ImageSpec.from_config(
            self.config.data,
            size,
            crop_fraction=1.0 if data.small else network.crop_fraction,
            resize_method=network.resize_method,
        )
        self.choose("data.crop_fraction", spec.crop_fraction)
        self.choose("data.resize_method", spec.resize_method)
        return sizes

    def _can_measure(self, network: Network) -> bool:
        config = self.config
        decided = self._resumed or self._evidence or config.train.warm_start.path
        by_hand = fitted_by_hand(config) or tuned_by_hand(config) or config.model.head != "linear"
        frozen_features = config.model.pretrained and "head" in stage_names(config)
        return bool(network.block_count and frozen_features and not (decided or by_hand))

    def _choose_readout(self, network: Network, measures: bool) -> None:
        model, train, data = self.config.model, self.config.train, self._data
        if evidence := self._evidence:
            self.choose("model.pooled_blocks", evidence.readout.blocks, evidence.why_readout)
            self.choose("model.pooling", evidence.readout.pooling)
            if evidence.readout.pooling == "grid":  # Where things are counts, so left is not right.
                self.choose("data.augment.flip_horizontal", 0.0)
        if not (model.pooled_blocks or model.pooling or train.ridge_penalty):
            return
        if not network.block_count or model.head != "linear":
            raise InputError(
                "model.pooled_blocks, model.pooling and train.ridge_penalty need a DINOv2 or a ViT "
                "with the linear head. Drop them, or choose --network dinov2_small."
            )
        blocks = model.pooled_blocks or (network.block_count,)
        if blocks[-1] > network.block_count:
            raise InputError(
                f"model.pooled_blocks has {blocks[-1]}, and {network.name} has "
                f"{network.block_count} blocks. Give numbers up to that."
            )
        if not measures:
            self.choose("model.pooled_blocks", blocks)
        floats = data.train_count * Readout(blocks, model.pooling or "mean").vectors * network.width
        solvable = data.train_count <= _MOST_SOLVED_IMAGES and floats <= _MOST_SOLVED_FLOATS
        if train.ridge_penalty and not solvable:
            raise InputError(
                f"train.ridge_penalty cannot solve a head on {data.train_count:,} images in "
                "reasonable time and memory. Drop it, and gradient steps fit the head."
            )
        if evidence and solvable and not (self.config.plugins.objective or train.label_smoothing):
            self.choose("train.ridge_penalty", evidence.penalty)

    def _choose_learning_from_val(self) -> None:
        train, data, group = self.config.train, self._data, current_group()
        judges_tuning = "tune" in stage_names(self.config) and train.tune is not False
        alone = group.size == 1 and not group.task.has_evaluator
        few = data.train_count + data.val_count <= _MOST_SOLVED_IMAGES
        able = bool(train.ridge_penalty) and alone and few
        if self._evidence and able and data.has_test and not judges_tuning:
            reason = "the test split stays unseen, and each validation answer is a held-out one"
            self.choose("train.learn_from_val", True, reason)
        if train.learn_from_val and not able:
            raise InputError(
                "train.learn_from_val needs a head that is solved in closed form, by one process, "
                f"on at most {_MOST_SOLVED_IMAGES:,} images. Drop it."
            )

    def _choose_decision(self) -> tuple[RateTarget, ...]:
        config, data = self.config, self._data
        if not self._resumed:  # A run without these outputs has no variables for them.
            if previous := previous_run(config):
                earlier = previous.read_config().decision.model_dump(exclude_defaults=True)
                own_target = config.decision.model_fields_set & set(TARGET_KEYS)
                for key, value in earlier.items():
                    if not (own_target and key in (*TARGET_KEYS, "positive")):
                        shown = "" if key == "unknown_rate" else "as in the previous run"
                        self.choose(f"decision.{key}", value, shown)
            self.choose("decision.unknown_rate", USUAL_UNKNOWN_RATE)
        taken = {"unknown", "novelty"} & set(config.export.output_names.values())
        if taken and config.decision.unknown_rate:
            raise InputError(
                f"The export has an output {taken.pop()} of its own. Give yours another name, or "
                "leave ours out with --unknown_rate 0."
            )
        return rate_targets(config.decision, data.class_names, data.multi_label)

    def _choose_monitor(self, targets: Sequence[RateTarget]) -> str:
        data, metrics = self._data, [*METRICS, "loss"]
        if targets and not data.multi_label:
            metrics += TARGET_METRICS
        if self.config.plugins.objective:
            from estimator_cls.models.objectives import objective_metric_names

            classes = len(data.class_names)
            metrics += objective_metric_names(self.config.plugins, data.multi_label, classes)
        if self.config.plugins.model_fn and (own := self.config.train.monitor):
            metrics.append(own)  # Its metrics are known only once it is traced.
        # A target moves the threshold with each evaluation, so only the ranking tells steps apart.
        self.choose("train.monitor", "map" if targets else headline_metric(data.multi_label))
        monitor = self.config.train.monitor or ""
        check_metric_name(monitor, "train.monitor", metrics, data.class_names)
        needed = {metric_class(monitor) or ""}
        if monitor in TARGET_METRICS:
            needed = {data.class_names[at] for at in targets[0].classes}
        if needed <= data.unvalidated:
            raise InputError(
                f"train.monitor {monitor}: no validation image is of {some(sorted(needed))}. Add "
                "some, or follow another metric."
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
