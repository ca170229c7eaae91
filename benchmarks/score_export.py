"""Scores an export on class folders with TensorFlow alone, and times it on one image.

python benchmarks/score_export.py runs/flowers/export/best/1767225600 flowers/test
"""

import json
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import tensorflow as tf

BATCH, TIMED, BINS = 25, 15, 15

if __name__ == "__main__":
    model = tf.saved_model.load(sys.argv[1])
    files = sorted(Path(sys.argv[2]).glob("*/*"))

    def classify(batch: list[Path]) -> list[tuple[bytes, float]]:
        images = tf.constant([file.read_bytes() for file in batch])
        answer = model.signatures["serving_default"](image_bytes=images)
        confidences = answer["probabilities"].numpy().max(axis=1)
        return list(zip(answer["class_names"].numpy(), confidences, strict=True))

    batches = (files[at : at + BATCH] for at in range(0, len(files), BATCH))
    names, confidences = zip(*(pair for batch in batches for pair in classify(batch)), strict=True)
    right = np.array([name.decode() for name in names]) == [file.parent.name for file in files]
    bins = np.minimum(np.multiply(confidences, BINS).astype(int), BINS - 1)
    gaps = np.bincount(bins, np.array(confidences, float) - right)
    seconds = []
    for file in files[:TIMED]:
        started = time.perf_counter()
        classify([file])
        seconds.append(time.perf_counter() - started)
    figures = {
        "accuracy": right.mean(),
        "calibration_error": np.abs(gaps).sum() / len(files),
        "latency_ms": 1000 * statistics.median(seconds),
    }
    print(json.dumps(figures))
