"""Chooses how an image reaches the network: its conversion, size, framing and augmentation."""

import math

from estimator_cls.backbones.network import Network, Size
from estimator_cls.data.images.spec import ImageSpec
from estimator_cls.errors import InputError
from estimator_cls.models.tiles import tile_for
from estimator_cls.recipe.draft import Draft
from estimator_cls.recipe.patch_choices import patch_block
from estimator_cls.runs.findings import Finding
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.manifest import read_manifest
from estimator_cls.runs.model_paths import find_export

__all__ = ["MOST_PIXELS", "choose_conversion", "choose_framing", "choose_size", "size_like_photos"]

# Images up to this many times a network's cheap side lose next to nothing in it.
_FITS_CHEAP_SIDE = 8 / 7
# The least and the most that `model.image_size` takes.
_SMALLEST_SIDE, _LARGEST_SIDE = 4, 4096
# An input of a run's own choosing has no more, so that a server needs under 3 GB for a photo.
MOST_PIXELS = 4_000_000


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
    on_patches = draft.config.model.head == "patches"
    if on_patches and draft.config.data.good and network.takes_any_size and not stated:
        size, reason = _inspection_size(draft, network, size)
    trial_sizes = (stated or size,) if stated or on_patches else _trial_sizes(draft, network, size)
    if evidence and evidence.why_size:
        size, reason = evidence.image_size, evidence.why_size
    elif evidence and evidence.image_size != size:
        size, reason = evidence.image_size, "the size that it was tried at"
        trial_sizes = (size,)
    size = draft.choose("model.image_size", size, reason)
    network.check_size(size)
    _choose_tiles(draft, network, size)
    if evidence and evidence.unaffordable:
        _note_lack_of_time(draft, "Errors remain", size, *evidence.unaffordable)
    return size, trial_sizes


def size_like_photos(photos: Size, pixels: float, network: Network) -> Size:
    """Find an input of about so many pixels, in the photos' own aspect ratio."""
    scale = min(math.sqrt(pixels / math.prod(photos)), _LARGEST_SIDE / max(photos))
    step = network.side_step
    fewest, most = math.ceil(network.smallest_side / step), _LARGEST_SIDE // step
    height, width = (min(max(round(side * scale / step), fewest), most) * step for side in photos)
    return height, width


def _inspection_size(draft: Draft, network: Network, least: Size) -> tuple[Size, str]:
    """Keep enough pixels for a defect of a few dozen, since no defect is there to measure by."""
    data, preset, photos = draft.data, draft.preset, draft.data.size
    harmless = math.prod(photos) / preset.harmless_shrinking**2
    if harmless <= math.prod(least):
        return size_like_photos(photos, math.prod(least), network), "it holds the photos' detail"
    wanted = size_like_photos(photos, min(harmless, MOST_PIXELS), network)
    share = patch_block(network, draft.config) / network.block_count
    images = data.train_count + data.val_count
    seconds = network.gflops_at(wanted) * share * images / draft.device.gflops
    allowed = draft.config.train.time_budget or preset.seconds
    size = wanted
    if seconds > allowed:
        pixels = max(math.prod(wanted) * allowed / seconds, math.prod(least))
        size = size_like_photos(photos, pixels, network)
    if size != wanted and not (draft.evidence and draft.evidence.why_size):
        _note_lack_of_time(draft, "A small defect may be missed", size, wanted, seconds)
    covered = network.cell_side * photos[0] / size[0]
    return size, f"a patch covers {covered:.0f} pixels of a photo, and a defect should fill one"


def _note_lack_of_time(draft: Draft, risk: str, size: Size, wanted: Size, seconds: float) -> None:
    photos, seen, better = (
        f"{height}x{width}" for height, width in (draft.data.size, size, wanted)
    )
    budget = 100 * math.ceil(1.05 * seconds / 100)
    finding = Finding.of(
        "input_too_small",
        f"{risk}: photos of {photos} pixels are shrunk to {seen}, and the time did not "
        f"allow {better}.",
        f"Train into a new --model_dir with --time_budget {budget}, or with --image_size {better}.",
    )
    draft.findings.append(finding)


def _choose_tiles(draft: Draft, network: Network, size: Size) -> None:
    patch = network.patch_size if network.takes_any_size else None
    tile = patch and not draft.resumed and tile_for(size, patch)
    if tile:
        draft.choose("model.tile_size", tile, "one pass cannot take the whole input")
    tile = draft.config.model.tile_size
    if tile and not patch:
        raise InputError(f"model.tile_size is for transformers of any size, not {network.name}.")
    if tile and (tile != network.nearest_size(tile) or tile[0] > size[0] or tile[1] > size[1]):
        raise InputError(
            f"model.tile_size must be whole patches of {patch} pixels, and fit in the input of "
            f"{size[0]}x{size[1]}. Drop it, and the run chooses."
        )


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
