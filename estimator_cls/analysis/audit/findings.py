"""What an audit finds in some labelled images."""

import functools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from estimator_cls.analysis.audit.label_errors import Features, second_opinions
from estimator_cls.analysis.audit.outliers import OUTLYING, strangeness
from estimator_cls.data.index import DataIndex, Example
from estimator_cls.features.copies import Fingerprints, duplicate_groups
from estimator_cls.metrics.neighbours import MOST_IMAGES, label_kinds, near_groups

__all__ = ["AuditFindings", "LabelIssue", "Outlier", "find_copies", "with_feature_findings"]

_FORMAT_VERSION = 1
# With fewer images, a class can be neither learnt nor measured.
_TINY_CLASS = 10


class LabelIssue(NamedTuple):
    """An example whose labels are likely wrong, and the likelier ones."""

    position: int
    suggested: tuple[str, ...]
    # 1 minus the given labels' probability, and the suggested ones' own.
    score: float
    probability: float


class Outlier(NamedTuple):
    """An example that is unlike all the others."""

    position: int
    score: float


@dataclass(frozen=True)
class AuditFindings:
    """An audit's results, as positions in `examples`. None marks a check that was not made."""

    index: DataIndex
    duplicates: Sequence[Sequence[int]] | None = None
    label_issues: Sequence[LabelIssue] | None = None
    outliers: Sequence[Outlier] | None = None
    # The network whose features were used, in words.
    features: str = ""
    # Groups that seem to show one object, and lie in several splits. Copies are in `leaks`.
    near_leaks: Sequence[Sequence[int]] | None = None

    @functools.cached_property
    def examples(self) -> Sequence[Example]:
        """All the audited examples, split by split."""
        return self.index.select("all")

    @functools.cached_property
    def splits(self) -> list[str]:
        """The split of each of `examples`."""
        return [name for name, examples in self.index.splits.items() for _ in examples]

    @functools.cached_property
    def leaks(self) -> list[Sequence[int]]:
        """The groups of copies that lie in more than one split."""
        return [g for g in self.duplicates or () if len({self.splits[at] for at in g}) > 1]

    @functools.cached_property
    def conflicts(self) -> list[Sequence[int]]:
        """Copies whose labels differ."""
        return [g for g in self.duplicates or () if len({self.examples[at].labels for at in g}) > 1]

    @functools.cached_property
    def harmless_copies(self) -> list[Sequence[int]]:
        """The groups of copies that neither leak nor differ in their labels."""
        harmful = {group[0] for group in (*self.leaks, *self.conflicts)}
        return [group for group in self.duplicates or () if group[0] not in harmful]

    @functools.cached_property
    def tiny_classes(self) -> dict[str, int]:
        """Their numbers of training images or, if none are audited, of all."""
        counted = self.index.splits.get("train", self.examples)
        sizes = Counter(name for example in counted for name in example.label_names)
        names = self.index.class_names[:1] if self.index.is_inspection else self.index.class_names
        return {name: sizes[name] for name in names if sizes[name] < _TINY_CLASS}

    def counts(self) -> dict[str, int]:
        """The number of each kind of finding, by its title."""
        found = {
            "Likely label errors": self.label_issues,
            "Groups of copies": self.duplicates,
            "Conflicting labels": self.conflicts,
            "Leaks between splits": self.leaks,
            "Near shots in splits": self.near_leaks,
            "Outliers": self.outliers,
            "Tiny classes": self.tiny_classes,
        }
        return {title: len(items or ()) for title, items in found.items()}

    def to_json(self) -> dict[str, object]:
        """Return the findings by the examples' ids, as `audit` writes them."""

        def ids(groups: Sequence[Sequence[int]]) -> list[list[str]]:
            return [[self.examples[at].id for at in group] for group in groups]

        def label(names: Sequence[str]) -> list[str] | str:
            return list(names) if self.index.multi_label else names[0]

        return {
            "format_version": _FORMAT_VERSION,
            "examples": len(self.examples),
            "features": self.features,
            "label_issues": [
                {
                    "id": self.examples[at].id,
                    "split": self.splits[at],
                    "given": label(self.examples[at].label_names),
                    "suggested": label(suggested),
                    "score": round(score, 6),
                }
                for at, suggested, score, _ in self.label_issues or ()
            ],
            "duplicates": ids(self.duplicates or ()),
            "conflicts": ids(self.conflicts),
            "leaks": ids(self.leaks),
            "near_leaks": ids(self.near_leaks or ()),
            "outliers": [
                {"id": self.examples[at].id, "split": self.splits[at], "score": round(score, 2)}
                for at, score in self.outliers or ()
            ],
            "tiny_classes": self.tiny_classes,
        }


def find_copies(index: DataIndex, fingerprints: Fingerprints) -> AuditFindings:
    """The findings that need no network."""
    return AuditFindings(index, duplicate_groups(index.select("all"), fingerprints))


def _near_leaks(findings: AuditFindings, features: Features) -> list[Sequence[int]] | None:
    examples, splits = findings.examples, findings.splits
    if len(set(splits)) < 2 or len(examples) > MOST_IMAGES:
        return None
    kinds, groups = label_kinds(example.labels for example in examples), defaultdict(list)
    for at, number in enumerate(near_groups(features(np.arange(len(examples))), kinds).tolist()):
        groups[number].append(at)
    copies = {tuple(group) for group in findings.leaks}
    parted = (group for group in groups.values() if len({splits[at] for at in group}) > 1)
    return [group for group in parted if tuple(group) not in copies]


def with_feature_findings(
    findings: AuditFindings, readouts: Sequence[Features], source: str
) -> AuditFindings:
    """Add the label issues and the outliers, the most suspect first, and the near shots.

    The first of the `readouts` gives the embeddings. Any others may judge the labels instead.
    """
    index, examples, issues = findings.index, findings.examples, []
    names, features = index.class_names, readouts[0]
    if len(names) > 1 or index.multi_label:
        copies = findings.duplicates or ()
        opinions = second_opinions(readouts, examples, copies, len(names), index.task)
        sizes = Counter(label for example in examples for label in example.labels)
        issues = [
            LabelIssue(at, tuple(names[label] for label in labels), score, probability)
            for at, (labels, score, probability) in enumerate(opinions)
            # Nothing is left to speak for the only image of a class.
            if labels != examples[at].labels
            and all(sizes[label] > 1 for label in examples[at].labels)
        ]
    scores = strangeness(features, len(examples))
    outliers = [Outlier(int(at), float(scores[at])) for at in np.flatnonzero(scores > OUTLYING)]
    return replace(
        findings,
        label_issues=sorted(issues, key=lambda issue: -issue.score),
        outliers=sorted(outliers, key=lambda outlier: -outlier.score),
        features=source,
        near_leaks=_near_leaks(findings, features),
    )
