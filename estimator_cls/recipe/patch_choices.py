"""Chooses the head on patches for a run that has too few defects for any other, and sets it up."""

from estimator_cls.backbones.network import Network, Size
from estimator_cls.config import Config
from estimator_cls.config.loading import changed_in
from estimator_cls.config.scopes import Scope
from estimator_cls.errors import InputError, counted
from estimator_cls.features.centres import AVERAGED_PARTS
from estimator_cls.features.patches import PATCH_PENALTY
from estimator_cls.recipe.draft import Draft
from estimator_cls.recipe.stats import DatasetStats

__all__ = [
    "choose_head",
    "choose_patch_settings",
    "has_few_defects",
    "patch_block",
    "rules_out_patches",
]

# From here on, held-out answers can tell which head is better.
_MANY_DEFECTS = 30
_MOST_CENTRES = 4096


def has_few_defects(config: Config, data: DatasetStats) -> bool:
    """Whether the run has good parts, and too few defects to choose a head by."""
    return bool(config.data.good) and data.class_counts[1] < _MANY_DEFECTS


def patch_block(network: Network, config: Config) -> int:
    """Number the block that the head on patches reads. Higher ones know objects, not surfaces."""
    return (config.model.pooled_blocks or network.blocks_at([0.5]))[-1]


def rules_out_patches(config: Config, network: Network, data: DatasetStats) -> str:
    """Name the setting or the fact that the head on patches cannot go with, or return ""."""
    train = config.train
    for_steps = Scope.TUNING, Scope.HEAD_STEPS, Scope.LAST_STAGE
    obstacles = {
        "multi-label data": data.multi_label,
        f"{network.name}, whose blocks it cannot read": not network.taps or len(network.parts) > 1,
        "random weights": not config.model.pretrained,
        "--teacher": train.teacher,
        "--trainable": train.trainable not in (("auto",), ("head",)),
        "train.tune": train.tune,
        "train.label_smoothing": train.label_smoothing,
        "plugins.objective": config.plugins.objective,
        "model.pooling": config.model.pooling,
        **{key: True for scope in for_steps for key in changed_in(config, scope)},
    }
    return next((name for name, is_there in obstacles.items() if is_there), "")


def choose_head(draft: Draft, network: Network) -> None:
    """Choose the head on patches where the evidence or the data asks for it, and check it."""
    config, data, evidence = draft.config, draft.data, draft.evidence
    if draft.resumed:
        return
    obstacle = rules_out_patches(config, network, data)
    defects = data.class_counts[1] if config.data.good else None
    if has_few_defects(config, data) and obstacle and defects:
        loss = "the head on patches would also flag new kinds of defect, but cannot go with"
        draft.choose("model.head", "linear", f"{loss} {obstacle}")
    elif has_few_defects(config, data):
        taught = f", and {counted(defects or 0, 'defect')} teach it more" * bool(defects)
        draft.choose("model.head", "patches", f"it flags any patch unlike the good ones{taught}")
    elif evidence and evidence.why_patches:
        draft.choose("model.head", "patches", evidence.why_patches)
    if defects == 0 and config.model.head != "patches":
        raise InputError("Only the head `patches` learns from good parts alone. Drop model.head.")
    if obstacle and config.model.head == "patches":
        raise InputError(
            "The head on patches is fitted at once on a pretrained network's frozen blocks, and "
            f"cannot go with {obstacle}. Drop that"
            + (", or add images of defects." if defects == 0 else ", or drop model.head.")
        )
    if config.model.good_centres and not (config.data.good and config.model.head == "patches"):
        raise InputError("model.good_centres needs --good and the head `patches`. Drop it.")


def choose_patch_settings(draft: Draft, network: Network, size: Size) -> None:
    """Fill in what the head on patches reads and keeps."""
    config = draft.config
    config.train.trainable = ("head",)
    draft.choose("model.pooled_blocks", (patch_block(network, config),))
    draft.choose("train.ridge_penalty", PATCH_PENALTY)
    if config.data.good:
        patches = size[0] * size[1] // network.cell_side**2
        count = draft.data.class_counts[0] * patches // AVERAGED_PARTS
        draft.choose("model.good_centres", min(max(count, 1), _MOST_CENTRES))
