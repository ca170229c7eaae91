"""The labels that deserve a second look: the audit's findings, and a run's mistakes."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING

from estimator_cls.analysis.audit.findings import find_copies, with_feature_findings
from estimator_cls.config import Config
from estimator_cls.data.index import DataIndex, Example
from estimator_cls.features.copies import Fingerprints
from estimator_cls.reviewing.questions import GRID_SIZE, Question
from estimator_cls.reviewing.standing import Standing
from estimator_cls.runs.manifest import read_manifest
from estimator_cls.training.stored_answers import read_split_answers

if TYPE_CHECKING:
    from estimator_cls.models.saved_run import SavedRun

__all__ = ["Doubts"]

# With fewer labels for each class, most photos would be doubted.
_FEWEST_FOR_EACH_CLASS = 5


def _runs_answers(run: "SavedRun", examples: Sequence[Example]) -> list[Question]:
    """Ask about each photo that a run has held out, with its answer, the surest first."""
    export, names = run.folder.newest_export(), run.model.class_names
    if not export or run.model.task.multi_label:
        return []
    positions = {example.id: at for at, example in enumerate(examples)}
    anywhere = DataIndex("", names, False, {"val": examples, "test": examples})
    questions = []
    for held, scores in read_split_answers(run.folder, read_manifest(export), anywhere).values():
        said = zip(scores.predicted.argmax(axis=1), scores.confidence().tolist(), strict=True)
        for example, (number, confidence) in zip(held, said, strict=True):
            likely = [(names[number], confidence)]
            questions.append(Question("mistake", [positions[example.id]], likely=likely))
    return sorted(questions, key=lambda question: -question.likely[0][1])


class Doubts:
    """Finds the doubts about some examples' labels, and lists those that are still open."""

    def __init__(self, examples: Sequence[Example], run: "SavedRun | None", config: Config) -> None:
        self._config, self._good = config, run and run.model.good
        self._runs_answers = _runs_answers(run, examples) if run else []
        # Each doubted photo's label at the time. Corrections alone do not call for another audit.
        self._audited: dict[int, str] = {}
        self._found: list[Question] = []

    def open_questions(self, standing: Standing, skipped: Collection[int]) -> list[Question]:
        """List the questions that nobody has answered, the likeliest errors first."""
        if not self._audited.keys() >= set(standing.labelled):
            self._found = list(self._audit(standing))
            self._audited = {at: standing.answers[at].label for at in standing.labelled}
        suspects = {found.photos[0] for found in self._found if found.kind == "suspect"}
        mistakes = (each for each in self._runs_answers if each.photos[0] not in suspects)
        errors = [found for found in self._found if found.kind in ("conflict", "suspect")]
        others = (found for found in self._found if found.kind == "outlier")
        questions = itertools.chain(errors, mistakes, others, _shots(standing))
        return [
            question
            for question in questions
            if self._is_open(question, standing) and not set(question.photos) <= set(skipped)
        ]

    def _is_open(self, question: Question, standing: Standing) -> bool:
        answers = [standing.answers[at] for at in question.photos]
        labels = {answer.label for answer in answers} - {""}
        if not labels or all(answer.checked for answer in answers):
            return False
        if question.kind == "conflict":
            return len(labels) > 1
        if not question.likely:
            return True
        said = question.likely[0][0]
        if question.kind == "mistake" and self._good:  # To an inspector, all defects are alike.
            return (said == self._good) != (self._good in labels)
        return said not in labels

    def _audit(self, standing: Standing) -> Iterator[Question]:
        positions, answers = standing.labelled, standing.answers
        names = tuple(sorted({answers[at].label for at in positions}))
        examples = [
            dataclasses.replace(
                standing.photos[at].example, labels=(names.index(label),), label_names=(label,)
            )
            for at in positions
            for label in [answers[at].label]
        ]
        index = DataIndex("", names, False, {"train": examples})
        findings = find_copies(index, Fingerprints(self._config))
        for group in findings.conflicts:
            photos = [positions[at] for at in group[:GRID_SIZE]]
            yield Question("conflict", photos, len(photos))
        if len(positions) < _FEWEST_FOR_EACH_CLASS * len(names):
            return
        readouts = [features[positions].__getitem__ for features in standing.embedded.readouts]
        findings = with_feature_findings(findings, readouts, "")
        for issue in findings.label_issues or ():
            likely = [(issue.suggested[0], issue.probability)]
            yield Question("suspect", [positions[issue.position]], likely=likely)
        for outlier in findings.outliers or ():
            yield Question("outlier", [positions[outlier.position]])


def _shots(standing: Standing) -> Iterator[Question]:
    """Ask about look-alikes with one label that could be given one group."""
    alike = defaultdict(list)
    for at in standing.labelled:
        alike[standing.embedded.objects[at], standing.answers[at].label].append(at)
    for photos in alike.values():
        grouped = [at for at in photos if standing.answers[at].group]
        loose = [at for at in photos if not standing.answers[at].group]
        unchecked = [at for at in loose if not standing.answers[at].checked]
        has_one_name = len({standing.answers[at].group for at in grouped}) <= 1
        if unchecked and len(photos) > 1 and has_one_name:
            shown = list(dict.fromkeys([*grouped[:1], *unchecked, *loose]))[:GRID_SIZE]
            yield Question("shots", shown, len(shown))
