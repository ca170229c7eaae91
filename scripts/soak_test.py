"""Trains through 200 evaluations, each with a verified export, and watches resident memory.

python -m scripts.soak_test
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from estimator_cls import SessionRunContext, SessionRunHook, api
from estimator_cls.config import Config
from estimator_cls.estimator.versions import list_versions
from tests.estimator.distributed import tiny

SETTLED = 20
LIMIT = 0.10


class Memory(SessionRunHook):
    def __init__(self) -> None:
        self.megabytes: list[float] = []

    def after_evaluation(
        self, run_context: SessionRunContext, metrics: Mapping[str, float]
    ) -> None:
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        self.megabytes.append(pages * os.sysconf("SC_PAGE_SIZE") / 2**20)


def main(evaluations: int, work: Path) -> int:
    settings = {
        "model.network": "small_cnn",
        "model.image_size": 8,
        "project.cache_dir": work / "cache",
        "train.batch_size": 4,
        "train.max_steps": 2 * evaluations,
        "train.eval_every_steps": 2,
        "train.patience": 0,
        "export.exporters": "best,final,latest",
        "export.exports_to_keep": 0,
    }
    data, memory = tiny.write_images(work / "data"), Memory()
    api.train(data, work / "run", config=Config(), settings=settings, hooks=[memory])
    exports = sum(len(list_versions(folder)) for folder in (work / "run/export").iterdir())
    settled, peak = memory.megabytes[SETTLED - 1], max(memory.megabytes[SETTLED - 1 :])
    print(
        f"{len(memory.megabytes)} evaluations, {exports} exports: {settled:.0f} MB after "
        f"{SETTLED}, at most {peak:.0f} MB later ({peak / settled - 1:+.1%})."
    )
    return 0 if peak < settled * (1 + LIMIT) else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--evaluations", type=int, default=200)
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(max(parser.parse_args().evaluations, SETTLED + 1), Path(temporary)))
