"""A run's report: one page on whether to trust the model, and what to fix."""

import datetime
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from estimator_cls.analysis.audit.findings import AuditFindings
from estimator_cls.analysis.charts import Chart, learning_curves, reliability_chart, trade_off_chart
from estimator_cls.analysis.pages import render
from estimator_cls.analysis.report.breakdown import (
    class_rows,
    confident_mistakes,
    confusion_of,
    located_answers,
)
from estimator_cls.analysis.report.frontier_section import frontier_html
from estimator_cls.config import Config
from estimator_cls.data.data_record import in_recorded_order
from estimator_cls.data.index import DataIndex, Example
from estimator_cls.errors import counted
from estimator_cls.metrics.assessment import score_findings
from estimator_cls.metrics.calibration import confidence_cuts, reliability_bins
from estimator_cls.metrics.decision import DecisionRule
from estimator_cls.metrics.intervals import share_interval, shots_per_object, wilson_interval
from estimator_cls.metrics.operating_points import target_in_words, trade_off
from estimator_cls.metrics.registry import METRICS, decision_metrics, is_share, metric_title
from estimator_cls.metrics.scores import Scores
from estimator_cls.runs.findings import Finding, merged
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.frontier import Frontier
from estimator_cls.runs.manifest import Manifest
from estimator_cls.training.held_out import unscored_classes
from estimator_cls.training.stored_answers import SplitAnswers

if TYPE_CHECKING:
    from estimator_cls.gate.report import CheckResult

__all__ = ["USUAL_LIST_LENGTH", "RunReport"]

_SPLIT_NAMES = {"test": "test", "val": "validation"}
USUAL_LIST_LENGTH = 12
# Of the lists that only give examples.
_LOCATED, _ODDEST_GOOD = 12, 6
_PLOTTED_BINS, _WORDED_BINS = 10, 5
# How far a band's confidence must lie outside its interval, and the objects that can show that.
_NOTABLE_GAP, _ENOUGH_OBJECTS = 0.01, 100
# The bootstrap goes class by class, and on more than this it would hold up the end of a run.
_QUICK_CLASSES, _QUICK_CELLS = 12, 20_000


class Headline(NamedTuple):
    """One of the large figures at the top of the page."""

    title: str
    value: float
    interval: tuple[float, float] | None
    images: int
    objects: int | None = None


def _as_typed(path: Path) -> str:
    absolute = Path(os.path.abspath(path))
    inside = absolute.is_relative_to(Path.cwd())
    return shlex.quote(str(absolute.relative_to(Path.cwd()) if inside else absolute))


@dataclass(frozen=True)
class RunReport:
    """All that goes into a run's report."""

    run: RunFolder
    config: Config
    index: DataIndex
    export: Path
    manifest: Manifest
    # The export's answers, by split.
    answers: Mapping[str, SplitAnswers]
    findings: AuditFindings
    # `validate`'s results. Only the `report` command takes the time for them.
    checks: Sequence["CheckResult"] | None = None
    # How the data differs from what the run was trained on.
    data_changes: str = ""
    # How many items each list shows.
    most: int = USUAL_LIST_LENGTH

    def html(self) -> str:
        """Render the page."""
        index, info, step = self.index, self.manifest.info, self.manifest.step
        history, frontier = self.run.read_history(), Frontier.read(self.run.frontier_file)
        split = next((name for name in _SPLIT_NAMES if name in self.answers), None)
        return render(
            "report",
            report=self,
            index=index,
            info=info,
            findings=self.findings,
            name=Path(os.path.abspath(self.run.path)).name,
            folder=_as_typed(self.run.path),
            most=self.most,
            today=datetime.date.today().isoformat(),
            steps=max([step, *(row["step"] for row in history)]),
            headlines=self._headlines(),
            curves=learning_curves(history, self.config.train.monitor or "accuracy", step),
            details=split and self._details(split),
            model_findings=self._model_findings(),
            targets=self._targets(),
            oddest_good=self._oddest_good_photos(),
            folds=self._folds(),
            frontier=frontier_html(frontier) if frontier and frontier.step == step else "",
            config_text=self.run.config_file.read_text("utf-8"),
        )

    def _model_findings(self) -> Sequence[Finding]:
        """Give the export's findings. A manifest of format 1 has none, so they are drawn now."""
        if self.manifest.format_version > 1:
            return self.manifest.findings
        scores = {split: answers.scores for split, answers in self.answers.items()}
        drawn = score_findings(scores, self.index.class_names, self.manifest.info)
        return merged(drawn, unscored_classes(self.index))

    def _headlines(self) -> list[Headline]:
        headlines = []
        for split, word in _SPLIT_NAMES.items():
            if split not in self.answers:
                continue
            scores, word = self.answers[split].scores, word.capitalize()
            count, right, objects = len(scores.right), int(scores.right.sum()), scores.object_count
            multi_label = scores.rule.task.multi_label
            if multi_label:
                classes, cells = scores.targets.shape[1], scores.targets.size
                quick = classes <= _QUICK_CLASSES and cells <= _QUICK_CELLS
                interval = scores.headline_interval() if quick or self.checks is not None else None
                value = METRICS["map"].compute(scores)
                headlines.append(Headline(f"{word} mAP", value, interval, count, objects))
            if not multi_label or len(headlines) == 1:
                title = f"{word} {'images wholly right' if multi_label else 'accuracy'}"
                interval = share_interval(scores.right, scores.objects)
                headlines.append(Headline(title, right / count, interval, count, objects))
        return headlines

    def _targets(self) -> list[tuple[str, Chart | None]]:
        """Describe the first few targets, each with its trade-off."""
        info, step, saved = self.manifest.info, self.manifest.step, self.run.checkpoints
        targets = info.get("rate_targets", [])[: self.most]
        if not targets:
            return []
        answers = {}
        if step in saved.steps():
            from estimator_cls.models.decisions import read_held_out  # It loads TensorFlow.

            logits, truth, _ = read_held_out(saved.prefix(step))
            answers["held-out"] = DecisionRule.stored_in(info).probabilities(logits), truth
        if test := self.answers.get("test"):
            answers["test"] = test.scores.probabilities, test.scores.targets
        described = []
        for target in targets:
            classes = [self.index.class_names.index(name) for name in target["classes"]]
            curves = {
                name: trade_off(*split_answers, classes) for name, split_answers in answers.items()
            }
            drawn = {name: c for name, c in curves.items() if c.hits[-1] and c.false_alarms[-1]}
            by_precision = target["kind"] == "precision"
            chart = trade_off_chart(drawn, target["threshold"], by_precision) if drawn else None
            described.append((target_in_words(target), chart))
        return described

    def _oddest_good_photos(self) -> list[tuple[Example, float]]:
        """List an inspector's good photos with the highest held-out scores."""
        step, saved = self.manifest.step, self.run.checkpoints
        if not self.config.model.good_centres or self.data_changes or step not in saved.steps():
            return []
        from estimator_cls.models.decisions import read_held_out  # It loads TensorFlow.

        logits, truth, _ = read_held_out(saved.prefix(step))
        index = in_recorded_order(self.run.examples_file, self.index)
        examples = [*index.splits["train"], *index.splits["val"]]
        if len(examples) != len(logits):  # The checkpoint has only some of their answers.
            return []
        scores = DecisionRule.stored_in(self.manifest.info).probabilities(logits)[:, 1]
        good = [(examples[at], float(scores[at])) for at in truth[:, 0].nonzero()[0].tolist()]
        return sorted(good, key=lambda pair: -pair[1])[:_ODDEST_GOOD]

    @staticmethod
    def _confidence_in_words(scores: Scores) -> str:
        """Say whether the answers are right as often as they claim, as far as these can show."""
        claimed, true = scores.rule.task.claims(scores.probabilities, scores.targets)
        shots = shots_per_object(scores.objects)
        bins = reliability_bins(
            scores.probabilities, scores.targets, scores.rule.task, _WORDED_BINS
        )
        gaps = {}
        for band in bins:
            low, high = wilson_interval(band.right, band.total, shots)
            gaps[band] = max(band.confidence - high, low - band.confidence)
        worst = max(gaps, key=gaps.__getitem__)
        if gaps[worst] > _NOTABLE_GAP:
            share = worst.right / worst.total
            verdict = "too sure" if worst.confidence > share else "right more often than it claims"
            return (
                f"No, it is {verdict}. Of {counted(worst.total, 'answer')} given with about "
                f"{worst.confidence:.2f}, {share:.0%} came true."
            )
        verdict = "Yes" if scores.object_count >= _ENOUGH_OBJECTS else "Too few images to tell"
        return (
            f"{verdict}. Its answers claim {claimed.mean():.0%} on average, and {true.mean():.0%} "
            "came true. No band of confidence is clearly off."
        )

    def _folds(self) -> list[Headline]:
        found = self.run.read_summary().get("cross_validation")
        if not found:
            return []
        return [
            Headline(metric_title(name), found["metrics"][name], interval, found["images"])
            for name, interval in found["intervals"].items()
            if is_share(name)
        ]

    def _details(self, split: str) -> dict[str, object]:
        """Break one split down. The test split is best, as validation chose the model."""
        (examples, scores), names = self.answers[split], self.index.class_names
        after, truth = scores.probabilities, (scores.targets, scores.rule.task)
        both = scores.rule.uncalibrated(after), after
        bins_before, bins_after = (reliability_bins(one, *truth, _PLOTTED_BINS) for one in both)
        is_scaled = scores.rule.temperature != 1
        cuts = confidence_cuts(scores.confidence(), scores.right)
        rates, shots = decision_metrics(scores), shots_per_object(scores.objects)
        novelty = () if scores.novelty is None else scores.novelty.tolist()
        unknown = [pair for pair in zip(examples, novelty, strict=False) if pair[1] > 1]
        return {
            "split": _SPLIT_NAMES[split],
            "images": len(scores.right),
            "split_size": len(self.index.splits[split]),
            "wrong": int((~scores.right).sum()),
            "metrics": {m.title: m.shown(m.compute(scores)) for m in METRICS.values()},
            "rates": {metric_title(name): value for name, value in rates.items()},
            "strangest": sorted(unknown, key=lambda pair: -pair[1]),
            "classes": class_rows(scores, names),
            "confusion": None if scores.rule.task.multi_label else confusion_of(scores, names),
            "mistakes": confident_mistakes(self.answers[split], names, self.most),
            "located": located_answers(self.answers[split], names, _LOCATED),
            "is_calibrated": not self.config.model.good_centres,
            **scores.calibration_errors(),
            "confidence": self._confidence_in_words(scores),
            "reliability": reliability_chart(bins_before * is_scaled, bins_after, shots),
            "cuts": [(cut, wilson_interval(cut.right, cut.kept, shots)) for cut in cuts],
        }
