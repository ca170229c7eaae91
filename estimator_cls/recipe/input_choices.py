"""Chooses how an image reaches the network: its conversion, size, framing and augmentation."""

from estimator_cls.backbones.network import Network, Size
from estimator_cls.data.images.spec import ImageSpec
from estimator_cls.recipe.draft import Draft
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.manifest import read_manifest
from estimator_cls.runs.model_paths import find_export

__all__ = ["choose_conversion", "choose_framing", "choose_size"]

# Images up to this many times a network's cheap side lose next to nothing in it.
_FITS_CHEAP_SIDE = 8 / 7
# The least that `model.image_size` takes.
_SMALLEST_SIDE = 4


def choose_conversion(draft: Draft, earlier: RunFolder | None) -> None:
    """Take the range and bands of a run that this one follows, or else the data's."""
    before = earlier.read_config().data if earlier else None
    for name, measured in draft.data.conversion._asdict().items():
        inherited = getattr(before, name, None)
        if inherited:
            draft.choose(f"data.{name}", inherited, "as in the earlier run")
        elif measured:
            draft.choose(f"data.{name}", measured)


def choose_size(draft: Draft, network: Network) -> tuple[Size, tuple[Size, ...]]:
    """Choose the input size. Return it, and the sizes to measure at, the smallest first."""
    stated, evidence = draft.config.model.image_size, draft.evidence
    size, reason = _unmeasured_size(draft, network)
    trial_sizes = (stated,) if stated else _trial_sizes(draft, network, size)
    if evidence and evidence.why_size:
        size, reason = evidence.image_size, evidence.why_size
    elif evidence and evidence.image_size != size:
        size, reason = evidence.image_size, "the size that it was tried at"
        trial_sizes = (size,)
    size = draft.choose("model.image_size", size, reason)
    network.check_size(size)
    return size, trial_sizes


def _unmeasured_size(draft: Draft, network: Network) -> tuple[Size, str]:
    """Return the size that suits the network, the data and the device, and the reason."""
    data, device, preset = draft.data, draft.device, draft.preset
    if network.cheap_side:
        side = network.nearest_side(preset.gpu_image_size if device.gpus else preset.cpu_image_size)
        size, reason = (side, side), f"for a {'GPU' if device.gpus else 'CPU'}"
        seconds = network.gflops_at(size) * data.train_count / device.gflops
        if data.small and seconds > preset.seconds:
            size = network.cheap_side, network.cheap_side
            reason = "the images are small, and many"
    else:
        height, width = (max(side, _SMALLEST_SIDE) for side in data.size)
        size, reason = network.usual_size((height, width) if data.small else None)
    teacher = None if draft.resumed else draft.config.train.teacher
    if teacher and not (network.transformer or network.users_own):
        theirs = read_manifest(find_export(teacher)).info["image_size"]
        if network.smallest_side <= min(theirs) and max(theirs) < max(size):
            size, reason = (theirs[0], theirs[1]), "as its teacher's"
    return size, reason


def _trial_sizes(draft: Draft, network: Network, size: Size) -> tuple[Size, ...]:
    """On a CPU, put the network's cheap size before `size` if the images fit in it."""
    side = network.cheap_side
    if not side or draft.device.gpus or side >= min(size):
        return (size,)
    fits = max(draft.data.size) <= round(side * _FITS_CHEAP_SIDE)
    return ((side, side), size) if fits else (size,)


def choose_framing(draft: Draft, network: Network, size: Size) -> None:
    """Choose how an image is fitted to the input, and which changes training makes to it."""
    config, small = draft.config, draft.data.small
    if small:
        # Small images are often characters or icons, which crops and flips destroy.
        draft.choose("data.augment.crop_probability", 0.0)
        draft.choose("data.augment.flip_horizontal", 0.0)
    if small and not config.model.pretrained:
        draft.choose("data.augment.zoom_out_probability", 0.0)
        draft.choose("data.augment.shift_probability", 0.5, "it costs small images no detail")
    if draft.evidence and draft.evidence.readout.pooling == "grid":
        draft.choose("data.augment.flip_horizontal", 0.0)  # Where things are counts.
    augment = config.data.augment
    draft.choose("data.augment.crop_probability", augment.crop_chance)
    draft.choose("data.augment.zoom_out_probability", augment.zoom_out_chance)
    draft.choose("data.augment.flip_horizontal", augment.flip_chance)
    draft.choose("data.augment.shift_probability", augment.shift_chance)
    spec = ImageSpec.from_config(
        config.data,
        size,
        crop_fraction=1.0 if small or draft.preset.keeps_edges else network.crop_fraction,
        resize_method=network.resize_method,
    )
    draft.choose("data.crop_fraction", spec.crop_fraction)
    draft.choose("data.resize_method", spec.resize_method)
