"""Images/s and latency of `serve`, against calling the same export in this process.

    python benchmarks/serving_throughput.py --model runs/flowers --images flowers/test

The server runs as its own process with default flags, and each client sends one photo at a time.
The ways take turns, round by round, so that a drifting machine affects them alike. Exits with
status 1 if REST reaches less than 85% of the fastest in-process way.
"""

import argparse
import contextlib
import itertools
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from estimator_cls.estimator.devices.startup import start_tensorflow
from estimator_cls.runs.model_paths import find_export
from estimator_cls.serving import Client

TARGET = 0.85


@dataclass
class Way:
    name: str
    run: Callable[[str, Mapping[str, np.ndarray]], object]
    threads: int
    batch_size: int = 1
    latencies: list[float] = field(default_factory=list)
    elapsed: float = 0.0

    @property
    def rate(self) -> float:
        return len(self.latencies) * self.batch_size / self.elapsed

    def measure(self, input_name: str, images: Sequence[bytes], seconds: float) -> None:
        def work(thread: int) -> None:
            photos = itertools.cycle(images[thread :: self.threads])
            while (sent := time.perf_counter()) < started + seconds:
                batch = np.array(list(itertools.islice(photos, self.batch_size)), dtype=object)
                self.run("serving_default", {input_name: batch})
                self.latencies.append(time.perf_counter() - sent)

        started = time.perf_counter()
        with ThreadPoolExecutor(self.threads) as pool:
            list(pool.map(work, range(self.threads)))
        self.elapsed += time.perf_counter() - started


@contextlib.contextmanager
def served(export: Path, *flags: str) -> Iterator[list[str]]:
    """Yields the REST and gRPC addresses of a `serve` process."""
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        ports = [f"--port={a.getsockname()[1]}", f"--rest_api_port={b.getsockname()[1]}"]
    command = [sys.executable, "-m", "estimator_cls.serve", f"--model={export}", *ports, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            addresses = [line.split()[1] for line in itertools.islice(server.stdout or (), 2)]
            if len(addresses) < 2:
                sys.exit("The server did not start.")
            yield addresses
        finally:
            server.terminate()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", required=True, type=find_export)
    parser.add_argument("--images", required=True, type=Path, help="a folder of JPEG or PNG files")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=10, help="for each way, in each round")
    arguments = parser.parse_args()
    clients = arguments.clients
    files = sorted(arguments.images.rglob("*"))
    images = [f.read_bytes() for f in files if f.suffix.lower() in (".jpg", ".jpeg", ".png")][:512]
    if len(images) < clients:
        parser.error(f"{arguments.images} needs at least {clients} JPEG or PNG files")

    with (
        served(arguments.model) as (rest_url, grpc_address),
        tempfile.TemporaryDirectory() as folder,
        served(arguments.model, f"--capture={folder}") as (capturing_url, _),
    ):
        start_tensorflow()
        from estimator_cls.predictors.graph_model import GraphModel

        with (
            GraphModel(arguments.model) as model,
            Client(rest_url, retries=0) as rest,
            Client(grpc_address, retries=0) as grpc,
            Client(capturing_url, retries=0) as capturing,
        ):
            (input_name,) = model.signature("serving_default").inputs
            ways = [
                Way(f"In-process, {clients} threads", model.run, clients),
                Way(f"In-process, batches of {clients}", model.run, 1, clients),
                Way(f"REST, {clients} clients", rest.run, clients),
                Way(f"gRPC, {clients} clients", grpc.run, clients),
                Way(f"REST, {clients} clients, with --capture", capturing.run, clients),
            ]
            for way in ways:  # oneDNN prepares its kernels anew for each batch size.
                way.measure(input_name, images, min(arguments.seconds, 3))
                way.latencies, way.elapsed = [], 0.0
            for _, way in itertools.product(range(arguments.rounds), ways):
                way.measure(input_name, images, arguments.seconds)

    fastest = max(way.rate for way in ways[:2])
    print("| Way | Images/s | Of in-process | p50 ms | p99 ms | Calls |\n|---|---|---|---|---|---|")
    for way in ways:
        p50, p99 = np.percentile(way.latencies, [50, 99]) * 1e3
        print(
            f"| {way.name} | {way.rate:.1f} | {way.rate / fastest:.0%} | {p50:.0f} | {p99:.0f} "
            f"| {len(way.latencies)} |"
        )
    return int(ways[2].rate < TARGET * fastest)


if __name__ == "__main__":
    sys.exit(main())
