import time

import numpy as np
from PIL import Image

from estimator_cls.config import load_config
from estimator_cls.data.loading import load_training_data
from estimator_cls.features.copies import Fingerprints


def test_fingerprints_that_are_computed_meanwhile_are_kept_and_are_the_usual_ones(tmp_path):
    for number in range(12):
        (folder := tmp_path / "photos" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(number).integers(0, 256, (32, 32, 3), np.uint8)
        Image.fromarray(noise).save(folder / f"{number}.png")
    early, usual = (
        load_config(overrides={"data.path": folder.parent, "project.cache_dir": tmp_path / name})
        for name in ("early", "usual")
    )
    examples = load_training_data(early.data, seed=0, cache_dir=tmp_path / "scan").select("all")
    everyone = np.arange(len(examples))

    with Fingerprints(early).computing_meanwhile(examples):
        deadline = time.monotonic() + 60
        while Fingerprints(early).missing(examples) and time.monotonic() < deadline:
            time.sleep(0.01)

    assert not Fingerprints(early).missing(examples)
    given, expected = (Fingerprints(each).rows(examples)[everyone] for each in (early, usual))
    np.testing.assert_array_equal(given, expected)
