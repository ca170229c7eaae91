import numpy as np
import pytest

from estimator_cls.data.index import Example, Source
from estimator_cls.reviewing.embedding import Embedded
from estimator_cls.reviewing.label_table import Answer, Row
from estimator_cls.reviewing.learner import QuickModel, points_of, worth_labelling
from estimator_cls.reviewing.photos import Photo
from estimator_cls.reviewing.standing import Standing


def clusters(sizes, noise, seed=0):
    dice, truth = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    truth = dice.permutation(truth)
    features = dice.normal(size=(len(sizes), 60))[truth] + dice.normal(0, noise, (len(truth), 60))
    return points_of([features.astype(np.float32)]), truth


def test_the_first_questions_find_every_cluster():
    points, truth = clusters([150, 60, 30, 30, 30], noise=0.4)
    assert len({*truth[worth_labelling(points, points[:0], None, 6)]}) == 5


def test_held_out_answers_are_those_of_a_fit_without_the_group():
    points, truth = clusters([20, 20, 20], noise=2)
    groups = np.arange(60) // 3
    without = QuickModel(points[3:], truth[3:], 3, groups[3:]).answers(points[[1]])
    held_out = QuickModel(points, truth, 3, groups).held_out(np.array([1]))
    assert held_out == pytest.approx(without, abs=1e-3)


@pytest.mark.parametrize(
    ("sizes", "noise", "is_rising"),
    [([4] * 60, 1.5, True), ([100] * 2, 0.5, False), ([5] * 2, 1, None)],
)
def test_the_trend_says_whether_more_labels_help(sizes, noise, is_rising):
    points, truth = clusters(sizes, noise)
    photos = [
        Photo(Example(str(at), (), str(at), 1, 1, Source("")), Row()) for at in range(len(truth))
    ]
    rows = {
        str(at): Row(Answer(str(name), "person"), pick="random") for at, name in enumerate(truth)
    }
    standing = Standing(photos, rows, Embedded([points], points, np.arange(len(truth))))
    assert standing.accuracy.is_rising is is_rising
