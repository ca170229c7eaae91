"""A seeded, stratified validation split that keeps related examples on one side."""

import dataclasses
import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from estimator_cls.data.image_records import content_hash
from estimator_cls.data.index import Example
from estimator_cls.errors import InputError

__all__ = [
    "connected_groups",
    "firm_links",
    "hold_out",
    "object_numbers",
    "related_groups",
    "with_near_groups",
]

_NO_LABEL = (-1,)


def connected_groups(count: int, links: np.ndarray | Sequence[Sequence[int]]) -> np.ndarray:
    """Number `count` positions so that those which a chain of linked pairs joins share a number.

    The numbers count from 0, in the order of each group's first position.
    """
    from scipy import sparse  # Slow to import, and a command's help does not need it.

    pairs = np.asarray(links, int).reshape(-1, 2)
    graph = sparse.coo_array((np.ones(len(pairs), bool), pairs.T), (count, count))
    return np.asarray(sparse.csgraph.connected_components(graph, directed=False)[1], int)


def object_numbers(examples: Sequence[Example], links: Iterable[Sequence[int]] = ()) -> np.ndarray:
    """Number the examples from 0, with one number for those that must stay together.

    Those are identical images, members of one group, and the pairs of positions in `links`.
    """
    pairs, first_member = list(links), dict[tuple[int, str], int]()
    for position, example in enumerate(examples):
        names = example.image_digest or example.digest, example.group, example.near_group
        for kind, name in enumerate(names):
            if name is not None:
                pairs.append((position, first_member.setdefault((kind, name), position)))
    return connected_groups(len(examples), pairs)


def related_groups(
    examples: Sequence[Example], links: Iterable[Sequence[int]] = ()
) -> list[list[int]]:
    """List the positions of the examples that share each of the `object_numbers`."""
    groups = defaultdict(list)
    for position, number in enumerate(object_numbers(examples, links).tolist()):
        groups[number].append(position)
    return list(groups.values())


def firm_links(examples: Sequence[Example], pairs: Sequence[Sequence[int]]) -> list[list[int]]:
    """Keep the pairs that join two groups only if they cover half of the smaller one.

    Two batches, or two photos with many boxes, have some look-alikes by chance. Those alone would
    soon chain all the data into one object.
    """
    numbers = object_numbers(examples)
    sizes, matched = np.bincount(numbers), defaultdict(set)
    for pair in pairs:
        for one, other in (pair, pair[::-1]):
            matched[numbers[one], numbers[other]].add(one)

    def covers(one: int, other: int) -> bool:
        return bool(2 * len(matched[numbers[one], numbers[other]]) >= sizes[numbers[one]])

    return [[one, other] for one, other in pairs if covers(one, other) or covers(other, one)]


def with_near_groups(examples: Sequence[Example], links: Sequence[Sequence[int]]) -> list[Example]:
    """Give one `near_group` to the examples that `links`, which are pairs of positions, connect."""
    linked = {position for pair in links for position in pair}
    marked = list(examples)
    for positions in related_groups(examples, links):
        if linked.intersection(positions):
            name = min(content_hash(examples[at]) for at in positions)
            for at in positions:
                marked[at] = dataclasses.replace(examples[at], near_group=name)
    return marked


def hold_out(
    examples: Sequence[Example],
    fraction: float,
    seed: int,
    sides: Mapping[str, str] | None = None,
) -> tuple[list[Example], list[Example]]:
    """Split `examples` into training and validation, leaving each class one or more to train on.

    The draw depends on the images' content, so renaming or repacking them changes nothing.
    Images that have one of `sides` by their content hash keep it, and related images follow them.
    """

    def lot(unit: list[int]) -> bytes:
        digest = min(examples[position].digest for position in unit)
        return hashlib.sha256(f"{seed}/{digest}".encode()).digest()

    def tally(unit: Sequence[int]) -> Counter[int]:
        return Counter(label for at in unit for label in examples[at].labels or _NO_LABEL)

    totals = tally(range(len(examples)))
    held: Counter[int] = Counter()
    chosen: set[int] = set()

    def take(unit: list[int]) -> None:
        counts = tally(unit)
        if all(held[label] + count < totals[label] for label, count in counts.items()):
            held.update(counts)
            chosen.update(unit)

    candidates = defaultdict(list)
    for unit in sorted(related_groups(examples), key=lot):
        known = [sides.get(content_hash(examples[at])) for at in unit] if sides else []
        if "val" in known:
            staying = ("val",) if "train" in known else ("val", None)
            take([at for at, side in zip(unit, known, strict=True) if side in staying])
        elif "train" not in known:
            for label in tally(unit):
                candidates[label].append(unit)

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
