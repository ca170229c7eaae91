"""Looks for copies and near shots before a run trains, so that its figures count objects."""

import contextlib
import dataclasses
import logging
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from estimator_cls.data.image_records import content_hash, read_sides
from estimator_cls.data.index import DataIndex, Example
from estimator_cls.data.sampling import spread
from estimator_cls.data.splits import firm_links, hold_out, related_groups, with_near_groups
from estimator_cls.errors import InputError, RunError, counted
from estimator_cls.estimator.distributed.worker_group import current_group
from estimator_cls.features.copies import Fingerprints
from estimator_cls.features.shots import copy_pairs, shot_pairs
from estimator_cls.metrics.neighbours import MOST_IMAGES, label_kinds, near_pairs
from estimator_cls.models.classifier import Classifier
from estimator_cls.recipe.measuring import load_classifier
from estimator_cls.recipe.recipe import Recipe
from estimator_cls.runs.findings import Finding
from estimator_cls.runs.manifest import FEWEST_OBJECTS, SPLIT_WORDS
from estimator_cls.support.terminal import quietly
from estimator_cls.training import held_out
from estimator_cls.training.data_source import reading_findings, split_source
from estimator_cls.training.job import Job

__all__ = ["with_fair_splits"]

_log = logging.getLogger(__name__)
# Each test image costs a pass that training does not need, so a sample stands for them.
_TEST_IMAGES = 48
# A few look-alikes pass for shots in most data, and fewer than this share move no figure far.
_NOTABLE_SHARE = 0.1
_NAME_THE_OBJECT = "If several images show one object, name it in a group column."


def with_fair_splits(job: Job) -> Job:
    """Make the splits a fair test: keep each object's shots together, and leave copies out.

    Pixels are compared under every recipe, and embeddings too if the network is pretrained. A run
    that has started keeps its training and validation images, and the groups that it found.

    Returns:
        The job with the new splits and their findings, and with the network if it was loaded.
    """
    recipe, run, index, given = job.recipe, job.run, job.index, job.index.as_given()
    job = dataclasses.replace(job, index=given)
    examples = given.select("all")
    copies: list[list[int]] = []
    shots: list[list[int]] = []
    test_start = len(examples) - len(given.splits.get("test", ()))
    tested = list(range(test_start, len(examples)))
    if len(examples) > MOST_IMAGES:
        _log.info("So many images are not searched for resized copies or near shots.")
    else:
        if current_group().is_chief:
            copies, shots = _pixel_pairs(recipe, examples)
        embeds = recipe.config.model.pretrained and not recipe.model.plugins.model_fn
        if embeds:
            tested = [tested[at] for at in spread(len(tested), _TEST_IMAGES)]
        if embeds and not run.started:
            embeddings = _embeddings(job, np.array(tested, int) - test_start)
            positions = np.array([*range(test_start), *tested])
            kinds = label_kinds(examples[at].labels for at in positions)
            shots += positions[near_pairs(embeddings, kinds)].tolist()
        # Unlike CPUs may round their way to different pairs.
        copies, shots = current_group().from_chief((copies, firm_links(examples, shots)))

    # The pairs are positions, which drawing the split again would move.
    copy_images = [[examples[at].digest for at in pair] for pair in copies]
    grouped = iter(with_near_groups(examples, copies + shots))
    splits = {name: [next(grouped) for _ in members] for name, members in given.splits.items()}
    fair = dataclasses.replace(given, splits=splits)
    if fair.val_drawn and not run.started:
        fair = _drawn_again(recipe, fair)
    position = {example.digest: at for at, example in enumerate(fair.select("all"))}
    copies = [[position[digest] for digest in pair] for pair in copy_images]
    keeps_validation = run.started and "val" not in index.left_out
    fair, findings = held_out.without_copies(fair, copies, keeps_validation)
    if not any(finding.blocks for finding in findings):
        findings += _parted_shots(fair, {content_hash(examples[at]) for at in tested})
        findings += _unfound_shots(recipe, fair)
    # A run that has started makes no choice, so it has only its record of what they lacked.
    recorded = [finding for finding in index.findings if finding.code == "input_too_small"]
    findings += [*(recipe.findings or recorded), *held_out.unscored_classes(fair)]
    findings += reading_findings(fair)
    return dataclasses.replace(job, index=dataclasses.replace(fair, findings=findings))


def _pixel_pairs(
    recipe: Recipe, examples: Sequence[Example]
) -> tuple[list[list[int]], list[list[int]]]:
    fingerprints = Fingerprints(recipe.config)
    try:
        return copy_pairs(examples, fingerprints), shot_pairs(examples, fingerprints)
    except InputError as error:  # A file has changed since the scan, so another try may succeed.
        raise RunError(str(error)) from error


def _embeddings(job: Job, tested: np.ndarray) -> np.ndarray:
    """Embed the training images, the validation images, and the test images at `tested`.

    This loads the network if need be, and leaves it with the job if training can go on with it.
    """
    is_warm = bool(job.recipe.model.warm_start.path)
    if job.extractor:
        # The extractor's own is a draft's, which does not know how deep the run will tune.
        classifier = Classifier(job.recipe.model, blocks=job.extractor.classifier.blocks)
    else:
        # Training makes its own warm start, and reports that one.
        with quietly(logging.INFO) if is_warm else contextlib.nullcontext():
            classifier = load_classifier(job.recipe, job.recipe.model)
    bank = job.bank(classifier)
    if is_warm:
        job.extractor = None
    train, val = bank.embeddings("train"), bank.embeddings("val")
    return np.concatenate([train, val, bank.embeddings("test", tested)])


def _drawn_again(recipe: Recipe, index: DataIndex) -> DataIndex:
    """Draw the validation split again, now that shots of one object are in one group."""
    config, pool = recipe.config, [*index.splits["train"], *index.splits["val"]]
    source = split_source(config)
    sides = read_sides(source, pool) if source else None
    try:
        train, val = hold_out(pool, config.data.val_fraction, config.train.seed, sides)
    except InputError:  # Each class is one object.
        return index
    if {*index.splits["val"]} <= {*val}:
        return index
    _log.info(
        "Some images look like shots of one object. To keep those together, the validation split "
        "was drawn again, and now has %s.",
        counted(len(val), "image"),
    )
    return dataclasses.replace(index, splits={**index.splits, "train": train, "val": val})


def _parted_shots(index: DataIndex, tested: set[str]) -> Iterator[Finding]:
    """Yield a finding for each held-out split that has many shots of trained objects.

    Of the test images, just those with a hash in `tested` were searched in every way.
    """
    examples = index.select("all")
    splits = [name for name, members in index.splits.items() for _ in members]
    trained = held_out.seen_in("train", examples, splits, related_groups(examples))
    for split in ("val", "test"):
        whole = index.splits.get(split, ())
        searched = [e for e in whole if split == "val" or content_hash(e) in tested]
        count = sum(content_hash(example) in trained for example in searched)
        if not count or count < _NOTABLE_SHARE * len(searched):
            continue
        objects = len(related_groups(whole))
        too_little = held_out.too_little_left(objects * (1 - count / len(searched)), objects)
        # In a small data set, a rare variant of a class passes for one object.
        rests_on_them = too_little and count >= FEWEST_OBJECTS
        kind = f"{'sampled ' * (len(searched) < len(whole))}{SPLIT_WORDS[split]} image"
        yield Finding.of(
            "score_rests_on_copies" if rests_on_them else "near_shots_in_training",
            f"{count:,} of {counted(len(searched), kind)} are unusually like a training image. If "
            "they show the same object or batch, the figures are flattered.",
            "Keep each object in one split; `estimator-cls audit` shows them.",
        )


def _unfound_shots(recipe: Recipe, index: DataIndex) -> Iterator[Finding]:
    """Warn that some repeated shots may go undetected, if there is no test split to show it.

    It is a finding where the data has many shots, or a promise depends on it.
    """
    pool = [*index.splits["train"], *index.splits["val"]]
    if "test" in index.splits or any(example.group for example in pool):
        return
    sizes = Counter(example.near_group for example in pool if example.near_group)
    shots = sum(size for size in sizes.values() if size > 1)
    limit = (
        "Shots of one object that differ by more than a small shift may not be found. They would "
        "flatter the validation figures, and there is no test split to show that."
    )
    if shots >= _NOTABLE_SHARE * len(pool):
        fact = f"{shots:,} of {len(pool):,} images look like repeated shots of an object."
    elif recipe.model.rate_targets:
        fact = "The target's promise takes images that look different for different objects."
    else:
        if current_group().is_chief:
            assumption = "Validation takes images that look different for different objects."
            _log.info("%s %s", assumption, _NAME_THE_OBJECT)
        return
    yield Finding.of("objects_not_named", f"{fact} {limit}", _NAME_THE_OBJECT)
