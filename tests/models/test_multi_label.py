import numpy as np
import pytest
import tensorflow as tf

from estimator_cls.config.model import WildcatConfig
from estimator_cls.metrics.decision import DecisionRule
from estimator_cls.metrics.registry import score
from estimator_cls.metrics.scores import Scores
from estimator_cls.models.heads import WildcatHead, as_grid
from estimator_cls.tasks import MULTI_LABEL


def test_thresholds_are_fitted_in_training_and_decide_the_answers(bench):
    run = bench(multi_label=True, ap_method="voc2007")
    run.train(2)
    answers, thresholds = run.predict(), run.variables()["decisions/thresholds"]
    assert (thresholds != 0.5).all()
    np.testing.assert_array_equal(answers["predicted"], answers["probabilities"] >= thresholds)
    rule = DecisionRule(MULTI_LABEL, thresholds=thresholds.tolist())
    expected = score(Scores(answers["probabilities"], run.targets, rule, "voc2007"))
    for name in ("accuracy", "precision", "recall", "f1", "map"):
        assert run.metrics[name] == pytest.approx(expected[name])


@pytest.mark.parametrize(("k", "cells"), [(1, 1), (3, 3), (0.2, 4), (0.01, 1), (99, 20)])
def test_wildcat_pools_as_the_paper_says(k, cells):
    head = WildcatHead((4, 5, 6), 3, 0.0, WildcatConfig(maps=2, k=k, alpha=0.7))
    random = np.random.default_rng(1)
    x, kernel, bias = (random.normal(size=s).astype("f") for s in ((2, 4, 5, 6), (6, 6), (6,)))
    head.kernel.assign(kernel)
    head.bias.assign(bias)
    class_maps = (x @ kernel + bias).reshape(2, 4, 5, 3, 2).mean(axis=4)
    ranked = np.sort(class_maps.reshape(2, 20, 3), axis=1)
    logits = ranked[:, -cells:].mean(axis=1) + 0.7 * ranked[:, :cells].mean(axis=1)
    outputs = head.outputs(tf.constant(x))
    np.testing.assert_allclose(outputs["class_maps"], class_maps, atol=1e-5)
    np.testing.assert_allclose(outputs["logits"], logits, atol=1e-5)
    np.testing.assert_allclose(head(tf.constant(x), training=True), logits, atol=1e-5)


def test_a_transformers_patches_become_a_grid_row_by_row():
    tokens = tf.range(5.0)[None, :, None]
    assert as_grid(tokens)[0, ..., 0].numpy().tolist() == [[1, 2], [3, 4]]
