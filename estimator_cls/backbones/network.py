"""The `Network` record, which states all that the rest of the code may know of a backbone."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from estimator_cls.errors import InputError

if TYPE_CHECKING:
    import keras

__all__ = ["BuildOptions", "Network", "Size", "Tap", "Triple"]

# A height and a width.
Size = tuple[int, int]
# A value each for red, green and blue.
Triple = tuple[float, float, float]


@dataclass(frozen=True)
class Tap:
    """A place in the chain of blocks whose tokens, or whose map, the head may read."""

    # How many of the layers that `build_blocks` returns have run by then.
    depth: int
    # The length of each token, or the channels of the map.
    width: int
    # False if the network has just normalised the tokens itself.
    needs_normalising: bool = True
    # Set if another number of tokens come before the patches than elsewhere in the network.
    prefix_tokens: int | None = None


@dataclass(frozen=True)
class BuildOptions:
    """What a run asks of the layers that a network builds."""

    size: Size
    # False means random weights, which a checkpoint or a warm start may then replace.
    load_weights: bool = False
    # The user's copy of the published weights. It is set only with `load_weights`.
    weights: Path | None = None
    plugin_options: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Network:
    """What is known of a network before it is built. Each family is a subclass.

    A family implements `listed` and `build_blocks`. If it also states `taps`, a run on its
    published weights measures which of them to read, and solves the head in closed form.
    """

    # Whether it comes from the user's file or plug-in.
    users_own: ClassVar[bool] = False
    # Whether its published weights fit no other input than `image_size`.
    fixed_positions: ClassVar[bool] = False
    # Whether a network with a `patch_size` takes inputs that are not square.
    takes_rectangles: ClassVar[bool] = False
    # Whether the last layer of its chain only normalises each token.
    ends_in_normalisation: ClassVar[bool] = False
    # Whether it runs any Conv2D op, which oneDNN is slow at on some CPUs.
    convolves: ClassVar[bool] = True
    # Which checkpoints it loads, in words for the list of networks. Empty if it loads none.
    checkpoints: ClassVar[str] = ""

    name: str
    # Where the family finds its weights, such as a hub name or a file. Empty means that it has
    # none, and learns from scratch.
    source: str = ""
    # The side of the images that it was trained on.
    image_size: int = 224
    # Of values from 0 to 1.
    mean: Triple = (0.485, 0.456, 0.406)
    std: Triple = (0.229, 0.224, 0.225)
    bgr: bool = False
    crop_fraction: float = 1.0
    resize_method: str = "bicubic"
    smallest_side: int = 4
    transformer: bool = False
    # If set, the input must be a whole number of patches.
    patch_size: int | None = None
    # How many tokens come before the patches: the class token, and then any registers. Give 0
    # for tokens without a class token. A feature map ignores it.
    prefix_tokens: int = 1
    # Set if the network takes no other size.
    only_size: Size | None = None
    # One forward pass at `image_size`, which the recipe uses to estimate costs without a clock.
    gflops: float = 8.0
    licence: str = "see its model card"
    # The layer on which its authors put an auxiliary head.
    auxiliary_layer: str | None = None
    # Whether `train.quant` is known to take all of its layers.
    simulates_int8: bool = False
    # The commit of the hub's repository that the weights come from.
    revision: str | None = None
    # A preset's `config.json`, from which its layers are built without asking the hub.
    architecture: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def listed(cls) -> Sequence[Self]:
        """Return the members of the family that `--network` takes by name."""
        return ()

    def download(self) -> None:
        """Fetch its published weights ahead of `build_blocks`. Raise `RunError` if that fails."""

    def build_blocks(self, options: BuildOptions) -> list["keras.Layer"]:
        """Build layers that, called in turn on normalised images, give a feature map or tokens."""
        raise NotImplementedError

    def adapt_warm_start(self, blocks: Sequence["keras.Layer"], misfits: Sequence[str]) -> None:
        """Fill in what it can of the variables named `misfits`, which had another shape there."""

    def check_taps(self, widths: Sequence[int]) -> None:
        """Raise `ValueError` unless the taps lie in a chain whose blocks give these widths."""
        for tap in self.taps:
            if not 0 < tap.depth <= len(widths) or widths[tap.depth - 1] != tap.width:
                raise ValueError(
                    f"{self.name} states a tap of width {tap.width} at depth {tap.depth}, but the "
                    f"blocks from its build_blocks give the widths {list(widths)}."
                )

    @property
    def has_published_weights(self) -> bool:
        """Whether a run can start from anything but random weights."""
        return bool(self.source)

    @property
    def parts(self) -> Mapping[int, "Network"]:
        """The networks in its chain, by the depth at which each starts from the pixels."""
        return {0: self}

    def part_at(self, depth: int) -> "Network":
        """Return the network whose block gives the output at a depth."""
        return self.parts[max(start for start in self.parts if start < max(depth, 1))]

    @property
    def taps(self) -> tuple[Tap, ...]:
        """The outputs that `model.pooled_blocks` counts, from the input up."""
        return ()

    @property
    def block_count(self) -> int:
        """How many blocks a head may choose from."""
        return len(self.taps)

    def blocks_at(self, shares: Sequence[float]) -> tuple[int, ...]:
        """Number the blocks that lie these shares of the way up, in each of its parts."""
        blocks, below = set(), 0
        for part in self.parts.values():
            blocks |= {below + math.ceil(round(share * part.block_count, 6)) for share in shares}
            below += part.block_count
        return tuple(sorted(blocks))

    @property
    def widths(self) -> tuple[int, ...]:
        """The width of each tap."""
        return tuple(tap.width for tap in self.taps)

    @property
    def cheap_side(self) -> int | None:
        """Its smallest useful input, if `train.preset` and the device may choose its size."""
        return None

    @property
    def weights_origin(self) -> str:
        """Where its published weights come from, in words for the list of networks."""
        return self.source or "none"

    def usual_size(self, small_images: Size | None) -> tuple[Size, str]:
        """Return its input size and the reason. `small_images` is the data's size, if tiny."""
        reason = "the size that it was trained at" if self.source else "its usual size"
        return (self.image_size, self.image_size), reason

    def gflops_at(self, size: Size) -> float:
        """Estimate the cost of one forward pass at an input size."""
        return self.gflops * (size[0] * size[1]) / self.image_size**2

    @property
    def side_step(self) -> int:
        """The pixels of which an input's side is best a multiple: a patch, or the usual stride."""
        return self.patch_size or 32

    def nearest_side(self, side: int) -> int:
        """Round one side of an input to a whole number of patches."""
        patch = self.patch_size or 1
        return max(round(side / patch), 1) * patch

    def nearest_size(self, size: Size) -> Size:
        """Round an input's size to whole patches, and make it square if it must be."""
        must_be_square = self.patch_size and not self.takes_rectangles
        height, width = (max(size),) * 2 if must_be_square else size
        return self.nearest_side(height), self.nearest_side(width)

    @property
    def cell_side(self) -> int:
        """The pixels along a patch, or about those along a cell of a map halfway up."""
        return self.patch_size or 16

    @property
    def takes_any_size(self) -> bool:
        """Whether its published weights fit a larger input of any shape."""
        is_bound = self.only_size or self.fixed_positions or self.users_own
        return not is_bound and (self.takes_rectangles or not self.patch_size)

    def check_size(self, size: Size) -> None:
        """Raise `InputError`, with the nearest size that works, if it cannot take `size`."""
        height, width = size
        if self.patch_size and size != self.nearest_size(size):
            shape = (
                "images whose sides are multiples"
                if self.takes_rectangles
                else "square images whose side is a multiple"
            )
            rule = f"{shape} of {self.patch_size}"
            nearest = "x".join(map(str, dict.fromkeys(self.nearest_size(size))))
        elif min(size) < self.smallest_side:
            rule = f"images of at least {self.smallest_side} pixels a side"
            nearest = str(self.smallest_side)
        elif self.only_size and self.only_size != size:
            rule = nearest = "x".join(map(str, self.only_size))
        else:
            return
        raise InputError(
            f"{self.name} takes {rule}, not {height}x{width}. Use --image_size {nearest}."
        )
