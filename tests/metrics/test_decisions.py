"""The statistics behind the decisions, each against a simulation whose truth is known."""

import numpy as np
import pytest
import tensorflow as tf
from scipy.special import expit, ndtr

from estimator_cls.config import DecisionConfig, load_config
from estimator_cls.errors import InputError
from estimator_cls.metrics.decision import DecisionRule
from estimator_cls.metrics.neighbours import deal_folds, near_groups
from estimator_cls.metrics.novelty import NoveltyModel, held_out_distances, radius_at
from estimator_cls.metrics.operating_points import RateTarget, choose_point, rate_targets
from estimator_cls.metrics.paired import paired_difference
from estimator_cls.metrics.scores import Scores
from estimator_cls.tasks import MULTI_LABEL, SINGLE_LABEL

NAMES = ("crack", "dent", "sound")


def two_classes(random, positives, negatives):
    """Logits that are normal about 2 for the positives and about 0 for the others."""
    truth = np.repeat([0, 1], [positives, negatives])
    score = expit(random.normal(2.0 * (truth == 0), 1))
    return np.column_stack([score, 1 - score]).astype("float32"), np.eye(2)[truth]


@pytest.mark.parametrize("kind", ["recall", "precision"])
def test_a_target_holds_on_new_images_about_as_often_as_its_confidence_says(kind):
    random, reached = np.random.default_rng(0), []
    for _ in range(300):
        point = choose_point(*two_classes(random, 200, 400), RateTarget(kind, 0.9, (0,), 0.9))
        cut = np.log(point.threshold / (1 - point.threshold))
        hits, alarms = 200 * ndtr(2 - cut), 400 * ndtr(-cut)
        reached.append(hits / 200 if kind == "recall" else hits / (hits + alarms))
    assert np.mean(np.array(reached) >= 0.9) > (0.87 if kind == "recall" else 0.8)
    assert np.mean(reached) < 0.95  # The margin is no wider than it need be.


def test_a_promise_takes_as_many_positives_as_is_said():
    target = RateTarget("recall", 0.95, (0,), 0.9)
    assert target.fewest_images == 45
    for count, promised in ((44, False), (45, True)):
        point = choose_point(*two_classes(np.random.default_rng(0), count, 50), target)
        assert (point.promised, point.hits) == (promised, count)


def test_several_positives_count_as_one_and_the_graph_decides_as_numpy_does():
    rule = DecisionRule(SINGLE_LABEL, 1.0, 0.3, positives=(0, 1))
    shares = np.array([[0.15, 0.2, 0.65], [0.1, 0.1, 0.8]], "float32")
    assert rule.class_ids(shares).tolist() == [1, 2]
    assert DecisionRule(SINGLE_LABEL, 1.0, 0.9, (0, 1)).class_ids(shares[:, ::-1]).tolist() == [
        2,
        0,
    ]
    logits = np.random.default_rng(0).normal(0, 2, (500, 3)).astype("float32")
    traced = rule.in_graph(tf.constant(logits))
    np.testing.assert_equal(traced["class_ids"].numpy(), rule.class_ids(rule.probabilities(logits)))


def test_multi_label_targets_are_by_class():
    config = load_config(overrides={"decision.target_recall": ["dent=0.8", "crack=0.95"]}).decision
    found = {t.classes: t.level for t in rate_targets(config, NAMES, MULTI_LABEL)}
    assert found == {(1,): 0.8, (0,): 0.95}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target_recall": 0.9}, "needs --positive"),
        ({"target_recall": 0.9, "positive": NAMES}, "but not all"),
        ({"target_recall": 0.9, "positive": ["crak"]}, "Did you mean crack"),
        ({"positive": ["dent"]}, "--positive needs"),
        ({"target_recall": {"dent": 0.9}}, "only on multi-label data"),
        ({"target_recall": 0.9, "target_precision": 0.9, "positive": ["dent"]}, "one threshold"),
    ],
)
def test_targets_that_mean_nothing_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        rate_targets(DecisionConfig(**settings), NAMES, SINGLE_LABEL)


def embeddings(random, count, centres):
    classes = np.arange(count) % len(centres)
    scales = np.linspace(0.1, 0.6, centres.shape[1])
    points = centres[classes] + scales * random.normal(size=(count, centres.shape[1]))
    return points.astype("float32"), np.eye(len(centres))[classes]


@pytest.mark.parametrize(("count", "shots"), [(600, 1), (60, 1), (100, 5)])
def test_the_stated_share_of_ordinary_images_is_unknown_even_after_repeated_shots(count, shots):
    random, rates = np.random.default_rng(0), []
    for _ in range(8):
        centres = random.normal(size=(3, 96))
        points, targets = (own.repeat(shots, axis=0) for own in embeddings(random, count, centres))
        points += random.normal(0, 0.02, points.shape)
        model = NoveltyModel.fitted(points, targets, 4)
        radius = radius_at(held_out_distances(points, targets, 4), 0.05)
        rates.append((model.distances(embeddings(random, 500, centres)[0]) > radius).mean())
        others, _ = embeddings(random, 50, random.normal(size=(3, 96)))
        assert (model.distances(others) > radius).all()
    assert 0.01 < np.mean(rates) < 0.07
    np.testing.assert_allclose(model.in_graph(tf.constant(others)), model.distances(others), 1e-4)


def test_shots_of_one_object_share_a_fold_and_look_alikes_do_not():
    random = np.random.default_rng(0)
    objects, targets = embeddings(random, 60, random.normal(size=(2, 64)))
    objects[::2] = objects[0] + 0.01 * random.normal(size=(30, 64))  # A class of look-alikes.
    shots = objects[1::2].repeat(2, axis=0) + 0.05 * random.normal(size=(60, 64))
    targets = np.vstack([targets, targets[1::2].repeat(2, axis=0)])
    groups = near_groups(np.vstack([objects, shots]), targets)
    assert len(set(groups)) == 60
    folds = deal_folds(groups, targets, 5)
    for own in (groups, folds):
        np.testing.assert_equal(own[60:], own[1:60:2].repeat(2))
    assert np.bincount(folds).tolist() == [24] * 5


def noisy_model(random, truth, difficulty, skill=2.5):
    logits = skill * truth + difficulty + random.normal(0, 0.7, truth.shape)
    return Scores((rule := DecisionRule(SINGLE_LABEL)).probabilities(logits), truth, rule)


def verdicts(images, metric, trials, skill=2.5):
    random = np.random.default_rng(0)
    for _ in range(trials):
        truth, difficulty = np.eye(3)[np.arange(images) % 3], random.normal(size=(images, 3))
        old, new = (noisy_model(random, truth, difficulty, own) for own in (2.5, skill))
        yield paired_difference(old, new, metric, NAMES)


@pytest.mark.parametrize("images", [30, 150, 500])
@pytest.mark.parametrize("metric", ["accuracy", "recall:dent"])
def test_equal_models_are_called_different_at_most_one_time_in_twenty(images, metric):
    assert np.mean([d.verdict != "cannot tell" for d in verdicts(images, metric, 1000)]) <= 0.05


def test_a_real_gap_is_found_on_as_many_images_as_were_asked_for():
    few = list(verdicts(100, "accuracy", 200, skill=3))
    assert np.mean([d.verdict == "better" for d in few]) < 0.3
    gap = np.mean([d.new - d.old for d in few])
    asked = min(few, key=lambda d: abs(d.new - d.old - gap)).images_needed
    assert np.mean([d.verdict == "better" for d in verdicts(asked, "accuracy", 100, 3)]) > 0.6


@pytest.mark.parametrize("metric", ["f1", "loss"])
def test_other_metrics_get_a_verdict_in_their_own_direction(metric):
    found = [next(verdicts(200, metric, 1, skill)).verdict for skill in (1, 2.5, 5)]
    assert found == ["worse", "cannot tell", "better"]
