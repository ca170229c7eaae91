import dataclasses

import numpy as np
import pytest

from estimator_cls.backbones.catalogue import NETWORKS
from estimator_cls.config import DataConfig, ModelConfig
from estimator_cls.data.index import Example, Source
from estimator_cls.features.ridge import Labels, RidgeFit
from estimator_cls.metrics import neighbours
from estimator_cls.models.spec import Readout
from estimator_cls.recipe import evidence
from estimator_cls.recipe.evidence import candidates, compare_readouts, labels_of, sample_of, widest
from estimator_cls.tasks import SINGLE_LABEL

NETWORK = NETWORKS["dinov2_small"]
READOUTS = candidates(NETWORK, ModelConfig())
WHOLE, PLAIN = widest(READOUTS), Readout((12,), "mean")
# Under widths of 1, a column stands for a whole vector.
ONES = [1] * 12
LAST, LOWER = PLAIN.columns_in(WHOLE, ONES), Readout((4, 6, 8), "deviation").columns_in(WHOLE, ONES)


def examples(classes, each):
    return [
        Example(f"{c}/{n}", (c,), f"{n * 7919 % 1009:04}{c}", 9, 9, Source(""))
        for c in range(classes)
        for n in range(each)
    ]


def features(signals, count=240, classes=4, seed=0):
    """Noise, with the classes' means added to some vectors at some strength."""
    random = np.random.default_rng(seed)
    vectors, labels = (
        random.normal(size=(count, WHOLE.floats(ONES), 16)),
        np.arange(count) % classes,
    )
    for positions, strength in signals:
        vectors[:, positions] += random.normal(0, strength, (classes, len(positions), 16))[labels]
    targets = np.eye(classes)[labels]
    return vectors.astype("float32"), Labels(
        targets, np.ones(count), np.arange(count), SINGLE_LABEL
    )


def weighed(vectors, labels, **options):
    pooled = vectors.reshape(len(vectors), -1)
    return compare_readouts(pooled, [16] * 12, READOUTS, labels, (168, 168), **options)


def test_the_plain_readout_stays_where_the_last_block_knows_best():
    found = weighed(*features([(LAST, 0.5)]))
    assert (found.readout, found.tuning_pays) == (PLAIN, False)
    assert f"{found.error:.1%} of 240 images" in found.why_readout


def test_richer_pooling_wins_where_it_tells_more():
    extremes = Readout((12,), "extremes")
    found = weighed(*features([(extremes.columns_in(WHOLE, ONES), 0.3)]))
    assert (found.readout, found.tuning_pays) == (extremes, False)


@pytest.mark.parametrize(
    ("standard_errors", "error", "wins"),
    [(0.9, 0.05, False), (1.1, 0.07, True), (1.1, 0.08, False), (2.1, 0.08, True)],
)
def test_a_richer_readout_with_more_errors_needs_a_clearer_lead(
    standard_errors, error, wins, monkeypatch
):
    def fit(losses, error):
        return RidgeFit(None, losses, np.arange(100), error, error, 0.0, 1.0, None, None)

    scatter = np.resize([-0.1, 0.1], 100)
    gains = scatter + standard_errors * scatter.std(ddof=1) / 10
    richer = Readout((12,), "extremes")
    fits = {PLAIN: fit(np.ones(100), 0.07), richer: fit(1 - gains, error)}
    monkeypatch.setattr(evidence, "_fits", lambda *_: fits)
    assert weighed(*features([])).readout == (richer if wins else PLAIN)


def test_tuning_pays_where_lower_blocks_know_more_and_errors_are_left():
    hard, easy = (features([(LOWER, strength)]) for strength in (0.22, 1))
    found = weighed(*hard)
    assert (found.readout.blocks, found.tuning_pays) == ((4, 6, 8), True)
    # Without fine-tuning, the top always stays.
    for frozen in (weighed(*hard, may_tune=False), weighed(*easy)):
        assert not frozen.tuning_pays and frozen.readout.blocks[-1] == 12


def test_richer_pooling_alone_is_no_reason_to_tune():
    deviations = [WHOLE.start_of(block, ONES) + 2 for block in (4, 12)]
    assert not weighed(*features([(deviations, 0.45)])).tuning_pays


@pytest.mark.parametrize("declared", [True, False])
def test_shots_of_one_object_do_not_favour_the_readout_that_memorises(declared, monkeypatch):
    objects, labels = features([(LAST, 0.35)], count=60)
    noise = 0.8 if declared else 0.3  # Declared shots need not look alike.
    shots = np.repeat(objects, 4, axis=0)
    shots += np.random.default_rng(1).normal(0, noise, shots.shape).astype("float32")
    singles = Labels(
        np.repeat(labels.targets, 4, axis=0), np.ones(240), np.arange(240), SINGLE_LABEL
    )
    given = dataclasses.replace(singles, groups=np.arange(240) // 4) if declared else singles
    found = weighed(shots, given)
    assert found.readout == PLAIN and found.error > 0.1

    monkeypatch.setattr(neighbours, "_NEAR", 0)
    fooled = weighed(shots, singles)
    assert fooled.readout != PLAIN and fooled.error < 0.02


def test_groups_and_equal_files_are_held_out_together():
    first, second, third, fourth = examples(2, 2)
    listed = [
        dataclasses.replace(first, group="patient"),
        dataclasses.replace(second, digest=fourth.digest),
        dataclasses.replace(third, group="patient"),
        fourth,
    ]
    groups = labels_of(listed, 2, SINGLE_LABEL, DataConfig()).groups
    assert groups[0] == groups[2] != groups[1] == groups[3]


def test_a_large_set_is_sampled_by_content_with_enough_of_each_class():
    many = examples(3000, 12)
    sample = sample_of(many)
    assert len(sample) == 1000 and sample == sample_of(many[::-1])
    assert np.bincount([example.labels[0] for example in sample]).min() >= 9


def test_many_images_or_classes_rule_out_wide_readouts():
    for images, classes in ((300_000, 10), (6000, 3000)):
        kept = candidates(NETWORK, ModelConfig(), images, classes)
        assert kept[0] == PLAIN and max(readout.floats(ONES) for readout in kept) <= 5
    assert candidates(NETWORK, ModelConfig(), 600, 10) == READOUTS


def test_what_the_user_states_is_not_measured():
    assert {r.blocks for r in candidates(NETWORK, ModelConfig(pooled_blocks="9, 5"))} == {(5, 9)}
    assert {r.pooling for r in candidates(NETWORK, ModelConfig(pooling="grid"))} == {"grid"}
