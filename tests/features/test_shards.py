import re
from pathlib import Path

import numpy as np

from estimator_cls.features.shards import FeatureStore


def mapped_kilobytes():
    return int(re.search(r"RssFile:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def test_rows_that_are_loaded_take_their_memory_once(tmp_path):
    values = np.random.default_rng(0).random((80, 100_000), np.float32)
    digests = [f"{number:064}" for number in range(len(values))]
    store = FeatureStore(tmp_path, values.shape[1:])
    with store.adding(len(values)) as add:
        add(digests, values)
    rows, before = store.rows(digests), mapped_kilobytes()

    rows.load()

    assert mapped_kilobytes() - before < values.nbytes / 4 / 1024
    for own in (rows, store.rows(digests)):
        np.testing.assert_array_equal(own[np.arange(len(values))], values)
