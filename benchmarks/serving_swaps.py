"""Sends at least 2,000 requests across five version swaps, the third to a broken version.

    python benchmarks/serving_swaps.py --image photo.jpg runs/a/export/best runs/a/export/final

The exports take turns. No client retries, and each answer must be one export's own.
Exits with status 1 if a request is lost.
"""

import argparse
import math
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from estimator_cls.estimator.devices.startup import start_tensorflow
from estimator_cls.estimator.versions import publish_version
from estimator_cls.runs.model_paths import find_export
from estimator_cls.serving import Client, ServingError
from estimator_cls.serving.answers import compare

REQUESTS, SWAPS, BROKEN_SWAP, CLIENTS = 2000, 5, 3, 8


@dataclass
class Outcome:
    lost: list[str] = field(default_factory=list)
    by_export: Counter[int] = field(default_factory=Counter)
    swaps: list[str] = field(default_factory=list)  # The state that each new version reached.

    @property
    def answered(self) -> int:
        return self.by_export.total()


def requests_across_swaps(exports: Sequence[Path], image: bytes, base: Path) -> Outcome:
    from estimator_cls.predictors.graph_model import GraphModel
    from estimator_cls.serving.server import ModelSource, Server, ServerOptions

    expected = []
    for export in exports:
        with GraphModel(export) as model:
            inputs = dict.fromkeys(model.signature("").inputs, np.array([image], dtype=object))
            expected.append(model.run("", inputs))
    outcome, lock, finished = Outcome(), threading.Lock(), threading.Event()

    def publish(swap: int) -> int:
        def write(folder: Path) -> None:
            shutil.copytree(exports[swap % len(exports)], folder, dirs_exist_ok=True)
            if swap == BROKEN_SWAP:
                (folder / "variables" / "variables.index").write_bytes(b"cut short")

        return int(publish_version(base, write).name)

    def send(address: str) -> None:
        with Client(address, retries=0) as client:
            while not finished.is_set():
                try:
                    answer = client.run("serving_default", inputs)
                    matches = [i for i, one in enumerate(expected) if not compare(one, answer)]
                    problem = "" if matches else f"an answer that no export gives: {answer}"
                except ServingError as error:
                    problem = str(error)
                with lock:
                    if problem:
                        outcome.lost.append(problem)
                    else:
                        outcome.by_export[matches[0]] += 1

    def let_requests_through() -> None:
        """A share of the total between swaps. The clients never pause, so more may be sent."""

        def done() -> int:
            with lock:
                return outcome.answered + len(outcome.lost)

        goal = done() + math.ceil(REQUESTS / (SWAPS + 1))
        wait(lambda: done() >= goal)

    def swap_to(swap: int, watcher: Client) -> str:
        version = publish(swap)
        wait(lambda: watcher.status().get(version, "LOADING") != "LOADING")
        return watcher.status()[version]

    publish(0)
    options = ServerOptions(grpc_port=0, rest_port=0, poll_seconds=0.02)
    with (
        Server([ModelSource("model", base)], options) as server,
        Client(server.rest_url) as watcher,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        clients = pool.map(send, [server.rest_url, server.grpc_address] * (CLIENTS // 2))
        try:
            for swap in range(1, SWAPS + 1):
                let_requests_through()
                outcome.swaps.append(swap_to(swap, watcher))
            let_requests_through()
        finally:
            finished.set()
        list(clients)
    return outcome


def wait(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 600
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the server made no progress for ten minutes")
        time.sleep(0.01)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("exports", nargs="+", type=find_export)
    parser.add_argument("--image", required=True, type=Path)
    arguments = parser.parse_args()
    start_tensorflow()
    with tempfile.TemporaryDirectory() as base:
        outcome = requests_across_swaps(arguments.exports, arguments.image.read_bytes(), Path(base))
    print(f"{outcome.answered} answered, {len(outcome.lost)} lost")
    print(f"The new versions became: {', '.join(outcome.swaps)}")
    for problem, count in Counter(outcome.lost).most_common(5):
        print(f"{count} times: {problem}")
    return int(bool(outcome.lost))


if __name__ == "__main__":
    sys.exit(main())
