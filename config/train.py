"""The `train` section, which sets the recipe and when to evaluate, save and stop."""

from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from estimator_cls.config.scopes import Scope
from estimator_cls.config.section import Names, Section, Share, UserPath
from estimator_cls.config.tuning import OptimizerConfig, ScheduleConfig
from estimator_cls.config.warm_start import WarmStartConfig

__all__ = ["TrainConfig"]

_AUTO = " Null lets the preset choose."
_CLOCK = " It goes by the clock, so a resumed run may differ from an uninterrupted one."


def _keywords_in_lower_case(names: tuple[str, ...]) -> tuple[str, ...]:
    keywords = ("auto", "all", "head")
    return tuple(name.lower() if name.lower() in keywords else name for name in names)


class TrainConfig(Section):
    """The recipe, and when to evaluate, save and stop."""

    preset: Annotated[Literal["fast", "balanced", "accurate"], Scope.FIXED] = Field(
        "balanced", description="Chooses every setting that is left null."
    )
    trainable: Annotated[
        Names, AfterValidator(_keywords_in_lower_case), Scope.FIXED | Scope.OUR_MODEL_FN
    ] = Field(
        ("auto",),
        min_length=1,
        description="`auto`, `all`, `head`, or layer-name prefixes to train with the head.",
    )
    seed: Annotated[int, Scope.FIXED | Scope.TASK] = Field(
        0, ge=0, lt=2**31, description="Decides the split, initial weights, order and augmentation."
    )
    batch_size: Annotated[PositiveInt | None, Scope.LAST_STAGE] = Field(
        None, le=2**20, description="Examples per step, over all devices." + _AUTO
    )
    accumulation_steps: Annotated[PositiveInt, Scope.TUNING] = Field(
        1,
        le=4096,
        description="Batches whose gradients make one step of `tune`. The step then has this many "
        "times `batch_size` examples, and needs the memory of one batch.",
    )
    epochs: Annotated[PositiveFloat | None, Scope.LAST_STAGE] = Field(
        None, le=1e9, description="Passes over the data." + _AUTO
    )
    max_steps: Annotated[PositiveInt | None, Scope.HEAD_STEPS] = Field(
        None, description="The run's length in steps, over all stages. It overrides `epochs`."
    )
    learning_rate: Annotated[PositiveFloat | None, Scope.LAST_STAGE] = Field(
        None, description="The rate after warm-up, before it decays." + _AUTO
    )
    weight_decay: Annotated[NonNegativeFloat | None, Scope.OUR_MODEL_FN | Scope.TUNING] = Field(
        None,
        description="On kernels only. AdamW decays them directly, by 0.01 if this is null. Other "
        "optimizers get an L2 term in the loss, with 4e-5 if null; a plug-in with none.",
    )
    label_smoothing: Annotated[float, Scope.OUR_MODEL_FN] = Field(
        0.0, ge=0, lt=1, description="The share of each training target that is spread evenly."
    )
    auxiliary_weight: NonNegativeFloat = Field(
        0.4, description="The weight of the loss of `model.auxiliary_layer`'s head."
    )
    moving_average_decay: Annotated[float | None, Scope.OUR_MODEL_FN | Scope.TUNING] = Field(
        None,
        gt=0,
        lt=1,
        description="Keep a moving average of the weights, and evaluate and export that.",
    )
    moving_average_warmup: bool = Field(
        True, description="After n steps, limit that decay to (1 + n) / (10 + n)."
    )
    backbone_rate_factor: PositiveFloat | None = Field(
        None, description="The last block's rate, as a multiple of the head's." + _AUTO
    )
    layer_decay: Share | None = Field(
        None, description="Each block's rate, as a multiple of the next one's." + _AUTO
    )
    precision: Literal["float32", "bfloat16", "float16"] | None = Field(
        None,
        description="What the network computes in on training images, and on validation images "
        "that the head learns from. Variables, exports and other evaluation are float32." + _AUTO,
    )
    quant: Annotated[bool, Scope.FIXED | Scope.OUR_MODEL_FN | Scope.TUNING] = Field(
        False, description="Simulate int8 while training, and write an int8 TFLite file."
    )
    quant_delay: Annotated[NonNegativeInt, Scope.FIXED | Scope.OUR_MODEL_FN] = Field(
        0, description="With `quant`, the float steps before that."
    )
    time_budget: PositiveFloat | None = Field(
        None,
        description="Seconds to plan for. Fine-tuning stops then at the latest; feature "
        "extraction, the head's fit and the last exports are not cut short." + _CLOCK,
    )

    previous_run: UserPath | None = Field(
        None,
        description="An earlier run on some of these images. They keep their side of its split, "
        "and the new model is compared with its model.",
    )
    teacher: Annotated[UserPath | None, Scope.OUR_MODEL_FN] = Field(
        None,
        description="A run or an export to distil. Without `data.path`, the student takes that "
        "run's data, split and decision settings.",
    )
    teacher_weight: Annotated[NonNegativeFloat, Scope.FIXED | Scope.OUR_MODEL_FN] = Field(
        1.0, description="The weight of the teacher's losses, beside the labels' 1."
    )
    unlabelled: UserPath | None = Field(
        None, description="More images for the student, which the teacher labels."
    )
    folds: Annotated[int | None, Scope.OUR_MODEL_FN] = Field(
        None, ge=2, le=20, description="Also report metrics cross-validated over this many folds."
    )

    ridge_penalty: Annotated[PositiveFloat | None, Scope.FIXED | Scope.OUR_MODEL_FN] = Field(
        None,
        description="Solve the head in closed form, under this penalty. Null lets the "
        "run measure it, or means that the head is fitted by gradient steps.",
    )
    learn_from_val: Annotated[bool | None, Scope.FIXED] = Field(
        None,
        description="Solve that head on the validation images too, and report each one's answer "
        "from the fit without it. Null means: if there is a test split, and no fine-tuning.",
    )
    tune: bool | None = Field(
        None,
        description="With `auto`, whether fine-tuning follows the head. Null lets the run measure "
        "that, or leaves it to `good_enough`.",
    )
    tune_probe: Share | None = Field(
        None,
        description="Fine-tuning ends if it has not beaten the head's validation loss after this "
        "share of its steps. Null means 0.35 if a run on a CPU chose to tune and has 50 validation "
        "images, and else never.",
    )
    head_steps: Annotated[PositiveInt | None, Scope.HEAD_STEPS] = Field(
        None, description="Gradient steps for fitting the head on frozen features." + _AUTO
    )
    head_penalties: Annotated[tuple[NonNegativeFloat, ...], Scope.HEAD_STEPS] = Field(
        (100.0, 30.0, 10.0, 3.0, 1.0, 0.1),
        min_length=1,
        description="The L2 penalties that those steps go through in turn. Validation picks one.",
    )
    good_enough: float | None = Field(
        None,
        description="With `auto`, skip fine-tuning if the head reaches this on `monitor`." + _AUTO,
    )
    unfreeze_share: Annotated[Share | None, Scope.FIXED] = Field(
        None, description="With `auto`, the share of blocks to fine-tune, from the top." + _AUTO
    )
    cached_views: Annotated[NonNegativeInt | None, Scope.LAST_STAGE] = Field(
        None,
        description="Augmented views of each image to cache besides the plain one, when the "
        "first blocks are frozen. Null means 0 for the head and 2 to 4 for fine-tuning.",
    )
    feature_memory_mb: NonNegativeFloat = Field(
        512.0, description="Cached features up to this size are held in memory, others on disk."
    )

    eval_every_steps: PositiveInt | None = Field(
        None, description="Steps between evaluations. It overrides `eval_every_epochs`."
    )
    eval_every_epochs: PositiveFloat | None = Field(
        None, description="Epochs between evaluations." + _AUTO
    )
    eval_max_batches: PositiveInt | None = Field(
        None, description="Batches per evaluation. Null covers every example."
    )
    eval_start_delay_secs: NonNegativeFloat = Field(
        0.0, description="Skip evaluations that fall this soon after the start." + _CLOCK
    )
    eval_throttle_secs: NonNegativeFloat = Field(
        0.0, description="Skip evaluations that fall this soon after the last one." + _CLOCK
    )
    eval_train_examples: NonNegativeInt = Field(
        0, description="Also evaluate on up to this many training images, logged as `train_eval`."
    )
    ap_method: Annotated[Literal["exact", "voc2007"], Scope.FIXED | Scope.TASK] = Field(
        "exact", description="Average precision over every rank, or VOC 2007's 11 points."
    )
    monitor: Annotated[str | None, Scope.FIXED | Scope.TASK] = Field(
        None,
        description="The validation metric that early stopping and the best export follow, such as"
        " `recall:CLASS`. Null means `accuracy`, or `map` for multi-label data or with a target.",
    )
    monitor_mode: Annotated[Literal["min", "max"] | None, Scope.FIXED | Scope.TASK] = Field(
        None, description="Which way is better. Null means `min` for a loss, else `max`."
    )
    min_delta: NonNegativeFloat = Field(
        0.0, description="For early stopping, a gain must be larger than this."
    )
    patience: NonNegativeInt | None = Field(
        None, description="Stop after this many evaluations without a gain; 0 never stops." + _AUTO
    )

    save_checkpoints_steps: PositiveInt | None = Field(
        None, description="Steps between checkpoints. Every evaluation saves one as well."
    )
    save_checkpoints_secs: PositiveFloat = Field(
        600.0, description="Seconds between checkpoints, unless `save_checkpoints_steps` is set."
    )
    keep_checkpoint_max: NonNegativeInt = Field(
        2, description="How many recent checkpoints to keep besides the best; 0 keeps all."
    )
    keep_checkpoint_every_n_hours: PositiveFloat | None = Field(
        None, description="Also keep one checkpoint for every so many hours."
    )
    log_every_steps: PositiveInt = Field(
        10, description="Steps between training rows in `metrics.jsonl`."
    )
    summary_every_steps: PositiveInt | None = Field(
        None, description="Steps between training points in TensorBoard. Null: `log_every_steps`."
    )

    optimizer: Annotated[OptimizerConfig, Scope.OUR_MODEL_FN | Scope.TUNING] = Field(
        default_factory=OptimizerConfig
    )
    schedule: Annotated[ScheduleConfig, Scope.OUR_MODEL_FN | Scope.TUNING] = Field(
        default_factory=ScheduleConfig
    )
    warm_start: WarmStartConfig = Field(default_factory=WarmStartConfig)
