"""A seeded, stratified validation split that keeps related examples on one side."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence

from estimator_cls.data.index import Example
from estimator_cls.errors import InputError

__all__ = ["hold_out", "related_groups"]

_NO_LABEL = (-1,)


def related_groups(examples: Sequence[Example]) -> list[list[int]]:
    """Group the positions that must stay together, linked by shared groups or identical images."""
    parent = list(range(len(examples)))

    def root(position: int) -> int:
        while parent[position] != position:
            parent[position] = parent[parent[position]]
            position = parent[position]
        return position

    first_image: dict[str, int] = {}
    first_member: dict[str, int] = {}
    for position, example in enumerate(examples):
        twin = first_image.setdefault(example.image_digest or example.digest, position)
        parent[root(position)] = root(twin)
        if example.group is not None:
            parent[root(position)] = root(first_member.setdefault(example.group, position))

    units = defaultdict(list)
    for position in range(len(examples)):
        units[root(position)].append(position)
    return list(units.values())


def hold_out(
    examples: Sequence[Example], fraction: float, seed: int
) -> tuple[list[Example], list[Example]]:
    """Split `examples` into training and validation, leaving each class one or more to train on.

    The draw depends on the images' content, so renaming or repacking them changes nothing.
    """

    def lot(unit: list[int]) -> bytes:
        digest = min(examples[position].digest for position in unit)
        return hashlib.sha256(f"{seed}/{digest}".encode()).digest()

    def tally(unit: Sequence[int]) -> Counter[int]:
        return Counter(label for at in unit for label in examples[at].labels or _NO_LABEL)

    candidates = defaultdict(list)
    for unit in sorted(related_groups(examples), key=lot):
        for label in tally(unit):
            candidates[label].append(unit)

    totals = tally(range(len(examples)))
    held: Counter[int] = Counter()
    chosen: set[int] = set()

    def take(unit: list[int]) -> None:
        counts = tally(unit)
        if all(held[label] + count < totals[label] for label, count in counts.items()):
            held.update(counts)
            chosen.update(unit)

    # Rare classes choose first: common ones get most of their share along the way.
    for label in sorted(totals, key=lambda label: (totals[label], label)):
        wanted = max(1, round(fraction * totals[label]))
        for unit in candidates[label]:
            if held[label] >= wanted:
                break
            if unit[0] not in chosen and tally(unit)[label] < 2 * (wanted - held[label]):
                take(unit)
        if not held[label]:  # Every unit overshoots, and too many is better than none.
            for unit in sorted(candidates[label], key=len):
                if not held[label]:
                    take(unit)

    if not chosen:
        raise InputError(
            "No validation split can be made: no class has two different images in different "
            "groups. Add images, or pass --eval_data."
        )
    return (
        [example for at, example in enumerate(examples) if at not in chosen],
        [example for at, example in enumerate(examples) if at in chosen],
    )
