import tracemalloc

import numpy as np
import pytest
from PIL import Image, ImageDraw

from estimator_cls.analysis.audit.findings import AuditFindings, find_copies, with_feature_findings
from estimator_cls.analysis.audit.label_errors import _BlockwiseFit, second_opinions
from estimator_cls.config import Config, DataConfig
from estimator_cls.data.index import DataIndex
from estimator_cls.data.loading import load_data
from estimator_cls.features import copies as duplicates
from estimator_cls.tasks import SINGLE_LABEL
from tests.analysis.scenes import example, scene


def clusters(count, classes, seed=0):
    random = np.random.default_rng(seed)
    labels = np.arange(count) % classes
    features = random.normal(0, 1, (classes, 32))[labels] + random.normal(0, 0.6, (count, 32))
    return features.astype(np.float32), labels


def audited(features, labels, classes, copies=(), multi_label=False):
    names = tuple(f"c{c}" for c in range(classes))
    rows = [np.atleast_1d(own).tolist() for own in labels]
    examples = [example(at, own, [names[c] for c in own]) for at, own in enumerate(rows)]
    index = DataIndex("made up", names, multi_label, {"train": examples})
    return with_feature_findings(AuditFindings(index, copies), [features.__getitem__], "made up")


def copies_in(folder):
    index = load_data(DataConfig(path=folder), keep_unlabelled=True)
    findings = find_copies(index, duplicates.Fingerprints(Config()))
    return [{findings.examples[at].id for at in group} for group in findings.duplicates]


def test_shots_that_are_no_copies_are_found_across_a_split():
    features, labels = clusters(90, 3)
    features[87:] = features[:3] + np.random.default_rng(1).normal(0, 0.02, (3, 32))
    examples = [example(at, [label], [f"c{label}"]) for at, label in enumerate(labels.tolist())]
    splits = {"train": examples[:80], "test": examples[80:]}
    index = DataIndex("made up", ("c0", "c1", "c2"), False, splits)
    found = with_feature_findings(
        AuditFindings(index, [[0, 87]]), [features.__getitem__], "made up"
    )
    assert (found.leaks, found.near_leaks) == ([[0, 87]], [[1, 88], [2, 89]])


def test_left_out_answers_are_those_of_fitting_again_without_the_example():
    features, labels = clusters(25, 3)
    everyone = np.arange(25)
    ridge = _BlockwiseFit(
        features.__getitem__, [example(at, [c]) for at, c in enumerate(labels)], everyone, 3
    )
    answers, _ = ridge.left_out(everyone)
    inputs, targets = ridge._inputs(everyone), np.eye(3)[labels]
    for at in everyone:
        weighted = inputs.T * ridge._weights * (everyone != at)
        gram = weighted @ inputs + ridge._penalty * np.eye(33)
        kernel = np.linalg.solve(gram, weighted @ targets)
        np.testing.assert_allclose(answers[at], inputs[at] @ kernel, atol=1e-8)


def test_changed_labels_come_first_with_their_old_labels():
    features, truth = clusters(400, 5)
    labels, changed = truth.copy(), np.arange(0, 400, 21)
    labels[changed] = (truth[changed] + 2) % 5
    issues = audited(features, labels, 5).label_issues
    assert {(i.position, i.suggested) for i in issues} == {
        (at, (f"c{truth[at]}",)) for at in changed
    }
    assert [i.score for i in issues] == sorted((i.score for i in issues), reverse=True)


def test_copies_do_not_vouch_for_each_others_label():
    features, labels = clusters(60, 3)
    features[:12], labels[:12] = features[0], 1
    issues = audited(features, labels, 3, copies=[list(range(12))]).label_issues
    assert {issue.position for issue in issues} == set(range(12))


def test_small_classes_are_reported_and_not_taken_for_errors():
    features, labels = clusters(3000, 4)
    kept = (labels < 2) | ((labels == 2) & (np.arange(3000) < 24)) | (np.arange(3000) == 3)
    findings = audited(features[kept], labels[kept], 4)
    assert findings.tiny_classes == {"c2": 6, "c3": 1}
    assert findings.label_issues == []


def test_a_missing_and_a_spurious_label_of_several():
    random = np.random.default_rng(0)
    truth = random.random((300, 4)) < 0.4
    features = truth @ random.normal(0, 1, (4, 32)) + random.normal(0, 0.4, (300, 32))
    given = truth.copy()
    missing, spurious = np.flatnonzero(truth[:, 0])[0], np.flatnonzero(~truth[:, 1])[-1]
    given[missing, 0], given[spurious, 1] = False, True
    found = audited(features, map(np.flatnonzero, given), 4, multi_label=True).to_json()
    assert {issue["id"]: issue["suggested"] for issue in found["label_issues"]} == {
        f"{at}.png": [f"c{c}" for c in np.flatnonzero(truth[at])] for at in (missing, spurious)
    }


def test_a_stranger_is_the_first_outlier():
    features, labels = clusters(200, 4)
    features[17] = np.random.default_rng(1).normal(0, 1, 32)
    outliers = audited(features, labels, 4).outliers
    assert outliers[0].position == 17
    assert len(outliers) <= 4


def test_memory_does_not_grow_with_the_square_of_the_count():
    count = 20_000  # One such square of float32 is 1.6 GB.
    features, labels = clusters(count, 10)
    coarse = np.random.default_rng(0).uniform(0, 255, (count, 36)).astype(np.float32)
    coarse[-1] = coarse[5] + 1
    tracemalloc.start()
    try:
        audited(features, labels, 10)
        pairs = [np.concatenate(pair).tolist() for pair in duplicates._close_pairs(coarse)]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert pairs == [[5, count - 1]]
    assert peak < 120e6


@pytest.mark.parametrize("block", [4, 1024])
def test_resized_reencoded_and_turned_copies_are_one_group(tmp_path, monkeypatch, block):
    monkeypatch.setattr(duplicates, "_BLOCK", block)
    for seed in range(20):
        scene(seed, size=(333, 251)).save(tmp_path / f"{seed}.png")
    original = scene(0, size=(333, 251))
    original.save(tmp_path / "coarse.jpg", quality=25)
    original.resize((83, 62)).save(tmp_path / "small.webp")
    original.resize((224, 224)).save(tmp_path / "square.jpg")
    (exif := Image.Exif())[0x0112] = 6
    original.rotate(90, expand=True).save(tmp_path / "turned.jpg", exif=exif)
    scene(0, (160, 115, 110), (333, 251)).save(tmp_path / "other colour.png")
    assert copies_in(tmp_path) == [
        {"0.png", "coarse.jpg", "small.webp", "square.jpg", "turned.jpg"}
    ]


def test_pages_with_one_layout_and_other_words_are_not_copies(tmp_path):
    random = np.random.default_rng(0)
    for number in range(12):
        draw = ImageDraw.Draw(page := Image.new("L", (300, 400), 255))
        draw.rectangle((0, 0, 300, 60), fill=40)
        for line in range(14):
            words = [
                "".join(random.choice(list("aeimnstw"), random.integers(2, 9))) for _ in range(5)
            ]
            draw.text((20, 80 + 22 * line), " ".join(words), fill=0, font_size=16)
        page.save(tmp_path / f"{number}.png")
    page.resize((150, 200)).save(tmp_path / "scan.jpg")
    assert copies_in(tmp_path) == [{"11.png", "scan.jpg"}]


def test_look_alike_parts_are_not_copies(tmp_path):
    pattern = np.where(np.arange(300) % 100 < 30, 60, 170)[:, None]
    for seed in range(12):
        patches = np.random.default_rng(seed).normal(0, 2.5, (8, 8)).astype("float32")
        pixels = pattern + np.asarray(Image.fromarray(patches).resize((300, 300)))
        (part := Image.fromarray(pixels.astype("uint8"))).save(tmp_path / f"{seed}.png")
    part.resize((150, 150)).save(tmp_path / "half.jpg")
    assert copies_in(tmp_path) == [{"11.png", "half.jpg"}]


def test_the_read_out_that_tells_the_classes_apart_judges_the_labels():
    features, truth = clusters(200, 4)
    blind = np.random.default_rng(1).normal(size=(200, 16)).astype("float32")
    wide = np.tile(features, 40)  # Wider than the fit takes whole.
    examples = [example(at, [(c + (at == 9)) % 4]) for at, c in enumerate(truth)]
    opinions = second_opinions([blind.__getitem__, wide.__getitem__], examples, (), 4, SINGLE_LABEL)
    assert [opinion.labels for opinion in opinions] == [(c,) for c in truth]


def test_many_blank_frames_are_one_group(tmp_path):
    for side in range(10, 50):
        Image.new("RGB", (side, side)).save(tmp_path / f"{side}.png")
    Image.new("RGB", (10, 10), "white").save(tmp_path / "white.png")
    assert copies_in(tmp_path) == [{f"{side}.png" for side in range(10, 50)}]
