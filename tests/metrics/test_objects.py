"""Bounds, intervals and paired tests on several shots of each object, against known truths."""

import numpy as np
import pytest
from scipy.special import expit, ndtr

from estimator_cls.metrics.decision import DecisionRule
from estimator_cls.metrics.intervals import map_interval, share_interval
from estimator_cls.metrics.operating_points import RateTarget, choose_point
from estimator_cls.metrics.paired import paired_difference
from estimator_cls.metrics.scores import Scores
from estimator_cls.tasks import SINGLE_LABEL

RULE = DecisionRule(SINGLE_LABEL)
# How many shots each object has, from a random generator and each object's ease.
SHOTS = {
    **{str(count): lambda random, ease, count=count: count for count in (1, 2, 5, 10)},
    "1 to 10": lambda random, ease: random.integers(1, 11, len(ease)),
    "more of the easy": lambda random, ease: 1 + (9.99 * ndtr(ease)).astype(int),
    "more of the hard": lambda random, ease: 1 + (9.99 * ndtr(-ease)).astype(int),
}


def photographed(random, count, shots, likeness):
    """Standard normal scores, of which the share `likeness` of the variance is the object's."""
    ease = random.normal(size=count)
    objects = np.repeat(np.arange(count), SHOTS[shots](random, ease))
    noise = random.normal(size=len(objects))
    return np.sqrt(likeness) * ease[objects] + np.sqrt(1 - likeness) * noise, objects


def point_for(kind, random, shots, likeness, counts_objects=True, positives=100):
    defects, defect_objects = photographed(random, positives, shots, likeness)
    sound, sound_objects = photographed(random, 100, shots, likeness)
    score = expit(np.r_[defects + 3, sound])
    truth = np.eye(2)[np.repeat([0, 1], [len(defects), len(sound)])]
    objects = np.r_[defect_objects, sound_objects + positives] if counts_objects else None
    target = RateTarget(kind, 0.9, (0,), 0.9)
    return choose_point(np.column_stack([score, 1 - score]), truth, target, objects)


def share_of_promises_kept(kind, shots, likeness, counts_objects=True, runs=300):
    random, kept = np.random.default_rng(0), []
    for _ in range(runs):
        point = point_for(kind, random, shots, likeness, counts_objects)
        cut = np.log(point.threshold / (1 - point.threshold))
        recall, false_alarms = ndtr(3 - cut), ndtr(-cut)
        if point.promised:
            kept.append((recall if kind == "recall" else recall / (recall + false_alarms)) >= 0.9)
    assert len(kept) > 0.9 * runs
    return np.mean(kept)


@pytest.mark.parametrize("likeness", [0.5, 0.99])
@pytest.mark.parametrize("shots", SHOTS)
def test_a_promised_recall_holds_on_new_objects_as_often_as_its_confidence_says(shots, likeness):
    assert share_of_promises_kept("recall", shots, likeness) >= 0.9


def test_counting_files_would_break_that_promise():
    assert share_of_promises_kept("recall", "10", 0.99, counts_objects=False) < 0.75


def test_a_promised_precision_holds_on_new_objects_too():
    assert share_of_promises_kept("precision", "1 to 10", 0.99) >= 0.9
    assert share_of_promises_kept("precision", "1 to 10", 0.99, counts_objects=False) < 0.8


def test_five_shots_of_twelve_objects_promise_nothing():
    point = point_for("recall", np.random.default_rng(0), "5", 0.99, positives=12)
    assert (point.positives, point.objects, point.trials, point.promised) == (60, 12, 12, False)


@pytest.mark.parametrize("shots", ["1", "5", "1 to 10"])
def test_an_accuracys_interval_covers_the_truth_nineteen_times_in_twenty(shots):
    random, covered = np.random.default_rng(0), []
    for _ in range(1000):
        scores, objects = photographed(random, 60, shots, 0.99)
        low, high = share_interval(scores > -1, objects)
        covered.append(low <= ndtr(1) <= high)
    assert 0.93 <= np.mean(covered) <= 0.99


def test_more_shots_do_not_narrow_the_interval_of_the_map():
    random = np.random.default_rng(0)
    targets = random.random((40, 3)) < 0.4
    scores = targets + random.normal(size=targets.shape)
    five_shots = scores.repeat(5, axis=0), targets.repeat(5, axis=0)
    interval = map_interval(*five_shots, objects=np.arange(40).repeat(5))
    assert interval == pytest.approx(map_interval(scores, targets))


@pytest.mark.parametrize(("metric", "runs"), [("accuracy", 500), ("recall:a", 500), ("loss", 20)])
def test_equal_models_are_rarely_told_apart_by_repeated_shots(metric, runs):
    random, verdicts = np.random.default_rng(0), []
    for _ in range(runs):
        objects = np.repeat(np.arange(60), random.integers(1, 11, 60))
        truth = np.eye(2)[objects % 2]
        old, new = (
            Scores(RULE.probabilities(truth + noise[objects]), truth, RULE, objects=objects)
            for noise in random.normal(size=(2, 60, 2))
        )
        verdicts.append(paired_difference(old, new, metric, ("a", "b")).verdict)
    assert np.mean(np.array(verdicts) != "cannot tell") <= (0.05 if runs > 100 else 0.15)


def test_ten_shots_of_one_object_give_no_verdict():
    objects = np.r_[np.arange(200), np.full(10, 200)]
    truth = np.eye(2)[objects % 2]
    answers = np.where((objects == 200)[:, None], 1 - truth, truth)
    old, new = (Scores(given, truth, RULE, objects=objects) for given in (answers, truth))
    assert paired_difference(old, new, "accuracy", ("a", "b")).verdict == "cannot tell"
