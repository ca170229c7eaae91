import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.kernel_ridge import KernelRidge

from estimator_cls.features.ridge import Labels, Ridge
from estimator_cls.metrics.calibration import calibration_error
from estimator_cls.tasks import MULTI_LABEL, SINGLE_LABEL, task_of


def blobs(shares, count, random, width=30, spread=0.35):
    means = np.random.default_rng(1).normal(0, spread, (len(shares), width))
    classes = random.choice(len(shares), count, p=shares)
    return means[classes] + random.normal(size=(count, width)), np.eye(len(shares))[classes]


def alone(targets, multi_label=False, weights=None):
    count = len(targets)
    return Labels(
        targets,
        np.ones(count) if weights is None else weights,
        np.arange(count),
        task_of(multi_label),
    )


@pytest.mark.parametrize("seed", range(3))
def test_held_out_answers_are_those_of_a_fit_without_the_group(seed):
    random = np.random.default_rng(seed)
    features, targets = blobs([0.5, 0.3, 0.2], 40, random)
    weights, groups = random.uniform(0.3, 3, 40), random.integers(15, size=40)
    kernel = features @ features.T
    fit = Ridge(kernel, Labels(targets, weights, groups, SINGLE_LABEL)).fit(0.3)

    unit, centred = kernel / kernel.diagonal().mean() + 1, targets - np.average(targets, 0, weights)

    def reference(kept, asked):
        model = KernelRidge(0.3, kernel="precomputed")
        model.fit(unit[kept][:, kept], centred[kept], weights[kept])
        return model.predict(unit[asked][:, kept])

    fitted, held_out = reference(groups >= 0, groups >= 0), np.empty((40, 3))
    for group in set(groups):
        held_out[groups == group] = reference(groups != group, groups == group)
    logits = kernel @ fit.dual + fit.bias
    gain = logits[:, 0].std() / fitted[:, 0].std()
    offsets = (logits - gain * fitted).mean(axis=0)
    np.testing.assert_allclose(logits, gain * fitted + offsets, atol=1e-8)
    np.testing.assert_allclose(fit.held_out, gain * held_out + offsets, atol=1e-8)


def test_new_images_get_calibrated_answers_and_a_rare_class_its_share():
    random = np.random.default_rng(0)
    (features, targets), (new, truth) = (blobs([0.8, 0.15, 0.05], n, random) for n in (600, 5000))
    centre = features.mean(axis=0)
    features, new = features - centre, new - centre
    fit = Ridge(features @ features.T, alone(targets)).best()
    probabilities = softmax(new @ features.T @ fit.dual + fit.bias, axis=1)
    assert calibration_error(probabilities, truth, SINGLE_LABEL) < 0.025
    np.testing.assert_allclose(probabilities.mean(axis=0), truth.mean(axis=0), atol=0.025)
    wrong = np.mean(probabilities.argmax(axis=1) != truth.argmax(axis=1))
    assert fit.error == pytest.approx(wrong, abs=0.03)

    weights = (targets / targets.mean(axis=0)).sum(axis=1) / 3
    weighed = Ridge(features @ features.T, alone(targets, weights=weights)).best()
    found = [
        ((new @ features.T @ own.dual + own.bias).argmax(axis=1) == 2)[truth[:, 2] > 0].mean()
        for own in (fit, weighed)
    ]
    assert found[1] > found[0] + 0.15


def test_multi_label_answers_are_calibrated():
    random = np.random.default_rng(0)
    features = random.normal(size=(3000, 20))
    chances = expit(features @ random.normal(0, 0.5, (20, 4)) + [0, -1, -2, -3])
    targets = (random.random(chances.shape) < chances).astype(float)
    seen, new = features[:500], features[500:]
    fit = Ridge(seen @ seen.T, alone(targets[:500], multi_label=True)).best()
    assert (
        calibration_error(expit(new @ seen.T @ fit.dual + fit.bias), targets[500:], MULTI_LABEL)
        < 0.03
    )


def test_a_class_in_one_group_is_learnt_but_not_judged():
    features, targets = np.eye(3)[[0, 0, 1, 1, 2]] - 1 / 3, np.eye(3)[[0, 0, 1, 1, 2]]
    for groups, judged in (([0, 1, 2, 2, 3], 2), ([0, 0, 1, 1, 2], 0)):
        labels = Labels(targets, np.ones(5), np.array(groups), SINGLE_LABEL)
        fit = Ridge(kernel := features @ features.T, labels).best()
        assert len(fit.losses) == judged
        assert (kernel @ fit.dual + fit.bias).argmax(axis=1).tolist() == [0, 0, 1, 1, 2]


@pytest.mark.parametrize(
    ("spread", "wrong", "noise"), [(0.6, 0, 0), (0.6, 0.05, 0.05), (0, 0, 1 / 3)]
)
def test_wrong_labels_are_told_from_a_fits_own_mistakes(spread, wrong, noise):
    random = np.random.default_rng(0)
    features, targets = blobs([1 / 3] * 3, 900, random, spread=spread)
    changed = random.choice(900, int(900 * wrong), replace=False)
    targets[changed] = np.roll(targets[changed], 1, axis=1)
    features -= features.mean(axis=0)
    fit = Ridge(features @ features.T, alone(targets)).fit(1.0)
    assert fit.label_noise == pytest.approx(noise, abs=0.02)
    assert fit.error - fit.label_noise > 0.01
