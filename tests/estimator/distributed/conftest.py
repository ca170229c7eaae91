import json

import pytest

from tests.estimator.distributed import tiny
from tests.estimator.distributed.launcher import Launcher, can_isolate


@pytest.fixture(scope="session")
def launcher(tmp_path_factory):
    if not can_isolate():
        pytest.skip("A cluster's ports listen on every interface, and `unshare` is not allowed.")
    with Launcher(tmp_path_factory.mktemp("logs")) as started:
        yield started


@pytest.fixture(scope="session")
def nine_images(built_once):
    return built_once("nine_images", tiny.write_images)


class Job:
    """`train` on nine images at batch 4, with nothing random in a step."""

    def __init__(self, launcher, data, folder):
        self.launcher, self.data, self.folder = launcher, data, folder
        self.exports = False

    def start(self, name, *flags, each=None, only=None, **counts):
        """`each` maps a task's position to its own flags, and `MISHAP=...` if it has one."""
        common = [*tiny.PLAIN_IMAGES, "--set=model.dropout=0", "--cache_dir", self.folder / "cache"]
        processes = []
        for at, config in enumerate(self.launcher.tf_configs(**counts) or [""]):
            words = [str(word) for word in (each or {}).get(at, [])]
            mishap = "".join(w.removeprefix("MISHAP=") for w in words if w.startswith("MISHAP="))
            task_flags = [word for word in words if not word.startswith("MISHAP=")]
            arguments = tiny.flags(self.data, self.folder / name, *common, *flags, *task_flags)
            if only is None or at in only:
                processes.append(
                    self.launcher.start(
                        "tests.estimator.distributed.unreported",
                        *arguments,
                        TF_CONFIG=config,
                        MISHAP=mishap,
                        EXPORTS="yes" if self.exports else "no",
                    )
                )
        return processes

    def run(self, name, *flags, statuses=None, **options):
        """Each task's output."""
        processes = self.start(name, *flags, **options)
        ended = [process.wait() for process in processes]
        outputs = [process.output for process in processes]
        assert ended == (statuses or [0] * len(processes)), "\n".join(outputs)
        assert "Traceback" not in "".join(outputs), "\n".join(outputs)
        assert self.exports or not list(self.folder.glob(f"{name}/export/*/[0-9]*"))
        return outputs

    def summary(self, name):
        return json.loads((self.folder / name / "summary.json").read_text())

    def rows(self, name, split):
        lines = (self.folder / name / "metrics.jsonl").read_text().splitlines()
        return [row for row in map(json.loads, lines) if row["split"] == split]

    def difference(self, left, right, step=None):
        both = (tiny.weights(self.folder / name, step) for name in (left, right))
        largest = tiny.largest_difference(*both)
        print(f"{left} and {right} differ by {largest:.1e}")
        return largest


@pytest.fixture
def job(launcher, nine_images, tmp_path):
    return Job(launcher, nine_images, tmp_path)
