"""Two listed networks that look at the same pixels, with one head on both."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from estimator_cls.backbones.network import BuildOptions, Network, Tap
from estimator_cls.errors import InputError

if TYPE_CHECKING:
    import keras

__all__ = ["Joined"]


@dataclass(frozen=True)
class Joined(Network):
    """Its chain is one member's blocks, and then the other's, which start again from the pixels.

    The last member gives the embedding, and is the one that fine-tuning changes.
    """

    members: tuple[Network, ...] = ()

    @classmethod
    def of(cls, members: Sequence[Network]) -> Self:
        """Join some networks. The name is theirs, with a plus between."""
        for member in members:
            if not member.taps:
                raise InputError(
                    f"{member.name} cannot be joined to another network, as the head cannot read "
                    "its blocks. Use it alone."
                )
        last = members[-1]
        return cls(
            "+".join(member.name for member in members),
            " and ".join(member.source for member in members),
            image_size=last.image_size,
            crop_fraction=last.crop_fraction,
            resize_method=last.resize_method,
            smallest_side=max(member.smallest_side for member in members),
            patch_size=math.lcm(*(member.patch_size or 1 for member in members)),
            transformer=any(member.transformer for member in members),
            gflops=sum(member.gflops_at((last.image_size,) * 2) for member in members),
            licence="; ".join(dict.fromkeys(member.licence for member in members)),
            members=tuple(members),
        )

    @property
    def parts(self) -> dict[int, Network]:
        """The members, by the depth at which each starts."""
        parts, start = {}, 0
        for member in self.members:
            parts[start] = member
            start += member.taps[-1].depth
        return parts

    @property
    def taps(self) -> tuple[Tap, ...]:
        """The first member's taps, and then the next one's."""
        return tuple(
            replace(tap, depth=start + tap.depth)
            for start, member in self.parts.items()
            for tap in member.taps
        )

    def build_blocks(self, options: BuildOptions) -> list["keras.Layer"]:
        """Build each member's blocks."""
        if options.weights:
            raise InputError(f"model.weights holds one network, and {self.name} is two. Drop it.")
        return [block for member in self.members for block in member.build_blocks(options)]
