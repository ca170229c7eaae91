"""What holds for every reading: the pattern's fields, labels that mean none, and known copies."""

import re
from collections import Counter
from collections.abc import Collection

from estimator_cls.config.data import DataConfig
from estimator_cls.data.index import Skipped
from estimator_cls.data.layout import some
from estimator_cls.data.listing import Listing
from estimator_cls.data.readers.columns import is_minus_one
from estimator_cls.data.readers.pattern import OUTSIDE_PATTERN, Patterns
from estimator_cls.data.readers.reading import OpenQuestionError
from estimator_cls.errors import counted

__all__ = ["UNLABELLED", "apply_pattern", "finished"]

UNLABELLED = re.compile(r"[\W_]*((no|not)[\W_]*|un)(label(l?ed|s)?|annotated)[\W_]*", re.IGNORECASE)
# What programs write for a missing value. `none` and `NA` are as often a class.
_MAYBE_MISSING = {"None", "nan", "NaN", "null", "NULL", "N/A", "n/a", "<NA>", "?"}
_ROBOFLOW_COPY = re.compile(r"(?P<source>.+)\.rf\.[0-9A-Za-z]{16,}\.\w+(#\d+)?")


def apply_pattern(listing: Listing, config: DataConfig) -> Listing:
    """Keep the entries whose ids match `data.pattern`, with the fields that it names."""
    patterns, entries = Patterns(config.pattern), listing.entries
    if config.pattern:
        listing.entries = []
    for entry in entries if config.pattern else ():
        fields = patterns.match(entry.id.rpartition("#")[0] if entry.box else entry.id)
        if fields is None:
            listing.skipped.append(Skipped(entry.id, OUTSIDE_PATTERN, bad=False))
            continue
        labels = (fields.label,) if fields.label else entry.labels
        split, group = fields.split or entry.split, fields.group or entry.group
        listing.entries.append(entry._replace(labels=labels, split=split, group=group))
    return listing


def finished(listing: Listing, config: DataConfig, known_classes: Collection[str]) -> Listing:
    """Complete what a reader has listed, or ask what a blank or a placeholder means."""
    _drop_placeholders(listing, config, known_classes)
    _settle_blanks(listing, config)
    _group_copies(listing)
    listing.drop_unused_classes()
    return listing


def _drop_placeholders(listing: Listing, config: DataConfig, known: Collection[str]) -> None:
    labels = listing.labels
    names = {*labels, *listing.classes} - {*known}
    placeholders = set(config.no_label or ())
    if config.no_label is None:
        placeholders = set(filter(UNLABELLED.fullmatch, names))
        doubtful = {
            name
            for name in names - {*listing.classes}
            if name in _MAYBE_MISSING or (is_minus_one(name) and not config.manifest.uncertain)
        }
        # Beside one other label, as in -1 and 1, it must be a class.
        if doubtful and len(labels - placeholders - doubtful) > 1:
            raise OpenQuestionError(
                f"The label {some(sorted(doubtful))} may be a class, or mean that there is none.",
                [{"data.no_label": sorted(placeholders | more)} for more in (doubtful, set())],
                "List the labels that mean none in data.no_label.",
            )
    if not placeholders & {*labels, *listing.classes}:
        return
    listing.classes = [name for name in listing.classes if name not in placeholders]
    for position, entry in enumerate(listing.entries):
        if entry.labels and not placeholders.isdisjoint(entry.labels):
            rest = tuple(label for label in entry.labels if label not in placeholders)
            listing.entries[position] = entry._replace(labels=rest or None)
    if config.no_label is None and placeholders & labels:
        listing.layout.notes.append(
            f"{some(sorted(placeholders))} is no class: its images have no label. "
            "--set 'data.no_label=[]' makes it one."
        )


def _settle_blanks(listing: Listing, config: DataConfig) -> None:
    """Ask what blank rows mean where images may have several labels. Elsewhere they have none."""
    key = "data.manifest.blank"
    if not listing.blank_ids or config.multi_label or config.manifest.blank:
        return
    if listing.multi_label and config.multi_label is None:
        several = sum(len(entry.labels or ()) > 1 for entry in listing.entries)
        raise OpenQuestionError(
            f"{counted(several, 'image has', 'images have')} several labels, and "
            f"{counted(len(listing.blank_ids), 'row is', 'rows are')} blank. A blank may mean that "
            "nobody has labelled the image, or that it shows none of the classes.",
            [{key: "skip"}, {key: "negative"}],
            f"Set {key} to skip or negative.",
        )
    listing.entries = [
        entry._replace(labels=None) if entry.id in listing.blank_ids else entry
        for entry in listing.entries
    ]


def _group_copies(listing: Listing) -> None:
    """Give one group to the altered copies that Roboflow makes of each photo."""
    sources = {
        position: found["source"]
        for position, entry in enumerate(listing.entries)
        if entry.group is None
        and ".rf." in entry.id
        and (found := _ROBOFLOW_COPY.fullmatch(entry.id))
    }
    counts = Counter(sources.values())
    for position, source in sources.items():
        if counts[source] > 1:
            listing.entries[position] = listing.entries[position]._replace(group=source)
    if len(counts) < len(sources):
        listing.layout.notes.append(
            "Roboflow's copies of a photo, which share the name before `.rf.`, stay on one side of "
            "a split."
        )
