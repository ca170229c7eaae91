"""Starts commands as processes of their own, cheaply, and away from the machine's network.

One process imports TensorFlow and forks for each command. TensorFlow's cluster port listens on
every interface, so an `isolated` launcher lives in a network namespace that has only loopback.
"""

import fcntl
import importlib
import json
import os
import runpy
import select
import signal
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[3]
_UNSHARE = ["unshare", "--map-root-user", "--net", "--mount"]
_PRELOADED = [
    *(f"estimator_cls.training.{name}" for name in ("pipeline", "fitting", "publishing")),
    "estimator_cls.train",
    "estimator_cls.analysis.report.quick_report",
    "sklearn.metrics",
    "tensorboard.summary.v2",
]
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def can_isolate():
    try:
        return subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode == 0
    except OSError:
        return False


class Process:
    def __init__(self, pid, log):
        self.pid, self._log = pid, log

    @property
    def output(self):
        return self._log.read_text(errors="replace") if self._log.exists() else ""

    def poll(self):
        """The exit status, negative for a signal; None while it runs."""
        try:
            return int(self._log.with_suffix(".status").read_text())
        except (OSError, ValueError):
            return None

    def send(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def until(self, condition, timeout=600, pause=0.01):
        """Wait for `condition` to hold. False if the process ends first."""
        deadline = time.monotonic() + timeout
        while not condition():
            if self.poll() is not None:
                return bool(condition())
            if time.monotonic() > deadline:
                self.send(signal.SIGKILL)
                raise TimeoutError(f"Still running after {timeout} s:\n{self.output}")
            time.sleep(pause)
        return True

    def wait(self, timeout=600):
        self.until(lambda: self.poll() is not None, timeout, pause=0.05)
        return self.poll()


class Launcher:
    def __init__(self, folder, isolated=True):
        self._folder, self._count, self._port = Path(folder), 0, 20000
        self._folder.mkdir(parents=True, exist_ok=True)
        self._isolated = isolated
        # gRPC would send even loopback traffic to a proxy.
        kept = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        self._server = subprocess.Popen(
            [*(_UNSHARE if isolated else ()), sys.executable, __file__, str(int(isolated))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**kept, "TF_CONFIG": "", "PYTHONSAFEPATH": "1", "PYTHONPATH": str(ROOT)},
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.communicate()

    def start(self, module, *arguments, **environment):
        """As `python -m module arguments`."""
        self._count += 1
        log = self._folder / f"{self._count}.log"
        request = [module, [str(argument) for argument in arguments], environment, str(log)]
        print(json.dumps(request), file=self._server.stdin, flush=True)
        return Process(int(self._server.stdout.readline()), log)

    def tf_configs(self, **counts):
        """A `TF_CONFIG` for each task of a cluster with so many of each type."""
        assert self._isolated
        cluster = {}
        for kind, count in counts.items():
            cluster[kind] = [f"127.0.0.1:{self._port + index}" for index in range(count)]
            self._port += count
        tasks = [{"type": kind, "index": at} for kind in counts for at in range(counts[kind])]
        return [json.dumps({"cluster": cluster, "task": task}) for task in tasks]

    def start_cluster(self, counts, module, *arguments):
        return [self.start(module, *arguments, TF_CONFIG=c) for c in self.tf_configs(**counts)]

    def mount(self, *arguments):
        """Run `mount` in the launcher's own mount namespace, which ends with it."""
        assert self._isolated
        process = self.start("mount", *arguments)
        assert process.wait() == 0, process.output

    def seen_from_outside(self, path):
        return Path(f"/proc/{self._server.pid}/root{path}")


def _run(module, arguments, environment, log):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
    os.dup2(1, 2)
    os.environ.update(environment)
    sys.argv = [module, *arguments]
    if module == "mount":
        os.execvp(module, sys.argv)
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def _serve(isolated):
    if isolated:
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", _IFF_UP))
    from estimator_cls.estimator.devices import startup

    # What start_tensorflow does up to the import. Threads and devices come after the fork.
    os.environ.update(
        TF_ENABLE_ONEDNN_OPTS="0", TF_CPP_MIN_LOG_LEVEL="3", CUDA_VISIBLE_DEVICES="-1"
    )
    with startup._muted_stderr(), startup._without_gc():
        for module in _PRELOADED:
            importlib.import_module(module)
    logs = {}

    def reap():
        for pid in list(logs):
            ended, wait_status = os.waitpid(pid, os.WNOHANG)
            if ended:
                status = os.waitstatus_to_exitcode(wait_status)
                Path(logs.pop(pid)).with_suffix(".status").write_text(str(status))

    requests = b""
    while True:
        reap()
        if not select.select([0], [], [], 0.02)[0]:
            continue
        received = os.read(0, 2**16)
        if not received:
            break
        requests += received
        if requests.endswith(b"\n"):
            request, requests = json.loads(requests), b""
            pid = os.fork()
            if pid == 0:
                return _run(*request)
            logs[pid] = request[-1]
            print(pid, flush=True)
    for pid in logs:
        os.kill(pid, signal.SIGKILL)
    return None


if __name__ == "__main__":
    _serve(isolated=sys.argv[1] == "1")
