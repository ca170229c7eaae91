"""What `shrink` reaches under a budget of 5 MB, as the rows of a table.

python benchmarks/small_models.py runs/flowers runs/trash
"""

import sys
import tempfile
from pathlib import Path
from statistics import mean

import numpy as np

from estimator_cls import api, start_tensorflow
from estimator_cls.config import Config
from estimator_cls.runs.folder import RunFolder
from estimator_cls.serving import Client
from estimator_cls.support.terminal import log_to_stderr


def check_answers(file: Path, data: Path, accuracy: float) -> None:
    """Fail unless the file is valid, and `evaluate`, `predict` and the server agree on it."""
    from estimator_cls.serving.server import ModelSource, Server, ServerOptions
    from estimator_cls.serving.validation import validate_export

    assert validate_export(file).passed
    rows = api.predict(file, data, split="test", config=Config())
    right = mean(row.class_name == Path(row.id).parent.name for row in rows)
    assert abs(right - api.evaluate(file, data, config=Config()).accuracy) < 1e-6
    assert abs(right - accuracy) < 1e-6
    options = ServerOptions(grpc_port=None, rest_port=0)
    with Server([ModelSource.from_model("model", file)], options) as server:
        served = Client(server.rest_url).predict(data / row.id for row in rows[::5])
    for row, answer in zip(rows[::5], served, strict=True):
        np.testing.assert_allclose(answer["probabilities"], row.arrays["probabilities"], atol=1e-5)


def main() -> None:
    log_to_stderr()
    start_tensorflow()
    for run in map(Path, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "small.tflite")
            result = api.shrink(run, max_size_mb=5, output=file, config=Config())
            check_answers(file, RunFolder(run).read_config().data.path, result.test_score)
        chosen = result.frontier.chosen
        print(f"| {run.name} | {chosen.name} | {chosen.size_mb:.1f} | {result.test_score:.1%} |")


if __name__ == "__main__":
    main()
