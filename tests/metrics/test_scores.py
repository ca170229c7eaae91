import numpy as np
import pytest
import tensorflow as tf
from easydict import EasyDict
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn import metrics as sklearn

from estimator_cls import api, evaluate
from estimator_cls.analysis.report.breakdown import class_rows
from estimator_cls.estimator.contract import ModeKeys
from estimator_cls.estimator.store import Store
from estimator_cls.metrics.decision import DecisionRule
from estimator_cls.metrics.intervals import average_precisions, map_interval, wilson_interval
from estimator_cls.metrics.registry import METRICS, Metric, measure, score
from estimator_cls.metrics.scores import Scores
from estimator_cls.models.model_fn import model_fn
from estimator_cls.tasks import MULTI_LABEL, SINGLE_LABEL, task_of

RANDOM = np.random.default_rng(0)
TARGETS = RANDOM.random((60, 4)) < 0.3
LOGITS = (TARGETS * 1.5 + RANDOM.normal(-2, 1, TARGETS.shape)).round(1)  # With ties.
PROBABILITIES = 1 / (1 + np.exp(-LOGITS))


def test_score():
    probabilities = np.array([[0.8, 0.2], [0.6, 0.4], [0.1, 0.9], [0.5, 0.5]])
    targets = np.eye(2)[[0, 1, 1, 0]]
    loss = -np.log([0.8, 0.4, 0.9, 0.5]).mean()
    assert score(Scores(probabilities, targets, DecisionRule(SINGLE_LABEL))) == pytest.approx(
        {"accuracy": 0.75, "map": 5 / 6, "loss": loss}
    )
    assert score(Scores(probabilities, targets, DecisionRule(MULTI_LABEL)))["accuracy"] == 0.5


def test_metrics_match_scikit_learn():
    thresholds = [0.1, 0.2, 0.3, 0.99]
    predicted = np.array(thresholds) <= PROBABILITIES
    ratios = sklearn.precision_recall_fscore_support(
        TARGETS, predicted, average="macro", zero_division=0
    )
    assert score(
        Scores(PROBABILITIES, TARGETS, DecisionRule(MULTI_LABEL, 1, thresholds))
    ) == pytest.approx(
        {
            **dict(zip(("precision", "recall", "f1"), ratios, strict=False)),
            "accuracy": sklearn.accuracy_score(TARGETS, predicted),
            "map": sklearn.average_precision_score(TARGETS, PROBABILITIES),
            "loss": sklearn.log_loss(TARGETS.ravel(), PROBABILITIES.ravel()),
        }
    )


def test_voc_2007_averages_the_best_precision_at_eleven_recalls():
    scores = np.array([[0.9, 0.1], [0.8, 0.2], [0.7, 0.3], [0.6, 0.4], [0.5, 0.5]])
    targets = np.array([[0, 0], [1, 0], [1, 0], [0, 0], [1, 0]])
    # Precision is 1/2, 2/3 and 3/5 at recalls of 1/3, 2/3 and 1.
    voc, exact = (average_precisions(scores, targets, method) for method in ("voc2007", "exact"))
    np.testing.assert_allclose(voc, [(7 * 2 / 3 + 4 * 3 / 5) / 11, np.nan])
    np.testing.assert_allclose(exact, [(1 / 2 + 2 / 3 + 3 / 5) / 3, np.nan])


def test_no_other_threshold_has_a_better_f1():
    rule = DecisionRule.fitted(LOGITS, TARGETS, MULTI_LABEL)
    for c, (threshold, own) in enumerate(
        zip(rule.thresholds, rule.probabilities(LOGITS).T, strict=True)
    ):
        f1 = [sklearn.f1_score(TARGETS[:, c], own >= cut) for cut in (threshold, *np.unique(own))]
        assert f1[0] == pytest.approx(max(f1))
    assert DecisionRule.fitted(LOGITS[:, :2], np.tile([0, 1], (60, 1)), MULTI_LABEL).thresholds == [
        0.5,
        0.5,
    ]


@pytest.mark.parametrize("method", ["exact", "voc2007"])
def test_the_map_interval_is_a_plain_bootstrap(method, monkeypatch):
    monkeypatch.setattr("estimator_cls.metrics.intervals._RESAMPLES", 40)
    monkeypatch.setattr("estimator_cls.metrics.intervals._FEWEST_RESAMPLES", 40)
    random = np.random.default_rng(1)
    targets = random.random((30, 2)) < [0.4, 0.06]
    scores = (random.random((30, 2)) + 0.4 * targets).round(1)  # With ties.
    random = np.random.default_rng(0)
    draws = [random.integers(30, size=30) for _ in range(40)]
    means = [np.nanmean(average_precisions(scores[d], targets[d], method)) for d in draws]
    assert map_interval(scores, targets, method) == pytest.approx(np.percentile(means, [2.5, 97.5]))


@pytest.mark.parametrize("correct", [0, 1, 50])
def test_wilsons_interval_at_the_ends(correct):
    expected = binomtest(correct, 50).proportion_ci(method="wilson")
    assert wilson_interval(correct, 50) == pytest.approx(expected)


def test_a_ratio_of_nothing_is_undefined_everywhere():
    """The truth is a, a, b and the answers are a, c, a."""
    scores = Scores(np.eye(3)[[0, 2, 0]], np.eye(3)[[0, 0, 1]], DecisionRule(SINGLE_LABEL))
    expected = [(0.5, 0.5, 0.5), (np.nan, 0, 0), (0, np.nan, np.nan)]
    np.testing.assert_equal([(c.precision, c.recall, c.f1) for c in scores.per_class()], expected)
    in_report = {row.name: row.scores for row in class_rows(scores, "abc")}
    assert str([in_report[name] for name in "abc"]) == str(scores.per_class())
    assert measure(scores, ["precision", "recall", "f1"]) == dict.fromkeys(
        ("precision", "recall", "f1"), 0.25
    )


def test_one_class_is_still_multi_label():
    scores = Scores(
        np.array([[0.9], [0.8], [0.1]]), np.array([[1], [0], [0]]), DecisionRule(MULTI_LABEL)
    )
    assert scores.precision_recall_f1[:, 0] == pytest.approx([0.5, 1, 2 / 3])


def test_training_ranks_the_probabilities_that_are_served(bench):
    """Logits of 20, 18 and 25 all give 1 in float32, so no client can tell those images apart."""
    run = bench(multi_label=True, classes=1)
    with (store := Store(tf.distribute.get_strategy(), 0)).tracing():
        labels = {"targets": run.targets}
        spec = model_fn({"image": run.images}, labels, ModeKeys.EVAL, EasyDict(run.params))
        rule = store.objects["decisions"].rule()
    logits, targets = np.float32([[20], [18], [25], [-3]]), np.float32([[1], [0], [1], [0]])
    served = rule.in_graph(tf.constant(logits))["probabilities"].numpy()
    in_training = spec.eval_metric_ops["accuracy"].compute(logits, targets)
    assert in_training["map"] == score(Scores(served, targets, rule))["map"] == pytest.approx(2 / 3)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.booleans(), st.floats(0.1, 10), st.integers(1, 6), st.integers(0, 99))
def test_the_rules_graph_and_numpy_forms_are_equal(multi_label, temperature, classes, seed):
    random = np.random.default_rng(seed)
    logits = random.normal(0, 8, (20, classes)).round(1).astype(np.float32)  # With ties.
    served = DecisionRule(task_of(multi_label), temperature).in_graph(tf.constant(logits))[
        "probabilities"
    ]
    # Each threshold is exactly some image's probability, where a rounding would show.
    rule = DecisionRule(task_of(multi_label), temperature, served[0].numpy().tolist())
    graph = {name: tensor.numpy() for name, tensor in rule.in_graph(tf.constant(logits)).items()}
    np.testing.assert_allclose(rule.probabilities(logits), graph["probabilities"], atol=1e-6)
    top = graph["class_ids"][:, None] == np.arange(classes)
    np.testing.assert_array_equal(
        rule.predicted(graph["probabilities"]), graph.get("predicted", top)
    )


@pytest.mark.slow
def test_a_listed_metric_shows_in_training_evaluate_and_the_report(train, monkeypatch, capsys):
    worst = Metric("Worst recall", lambda scores: np.nanmin(scores.precision_recall_f1[1]))
    monkeypatch.setitem(METRICS, "worst_recall", worst)
    result = train(trainable="head", max_steps=6, monitor="worst_recall")
    assert "worst_recall" in result.summary["best"]["metrics"]
    shown = f"Worst recall {result.summary['test']['worst_recall']:.2%}"
    assert shown in (result.model_dir / "report.html").read_text()
    assert evaluate.main([f"--model={result.model_dir}"]) == 0
    assert shown in capsys.readouterr().out
    assert api.evaluate(result.model_dir).metrics.keys() == {*METRICS, "unknown_rate"}
