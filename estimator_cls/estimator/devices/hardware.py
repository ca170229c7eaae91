"""Chooses the GPUs and the CPU kernels from what the machine has, before TensorFlow starts."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from estimator_cls.errors import InputError

__all__ = ["Gpu", "choose_kernels", "cpu_features", "pick_gpus", "select_gpus"]

_VISIBLE = "CUDA_VISIBLE_DEVICES"
# What `select_gpus` last wrote to the variable, and what the user had there before.
_users_visible: dict[str, str | None] = {}


@dataclass(frozen=True)
class Gpu:
    """A GPU as the driver lists it."""

    index: str
    uuid: str = ""
    memory_mb: float | None = None


def _installed_gpus() -> list[Gpu]:
    """List the GPUs that the driver knows, even those that TensorFlow has no libraries for."""
    query = ["nvidia-smi", "--query-gpu=index,uuid,memory.total", "--format=csv,noheader,nounits"]
    try:
        table = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    rows = [[cell.strip() for cell in line.split(",")] for line in table.splitlines()]
    return [
        Gpu(row[0], row[1], float(row[2]) if row[2].isdecimal() else None)
        for row in rows
        if len(row) == 3
    ]


def _visible_gpus(installed: list[Gpu], visible: str | None) -> list[Gpu]:
    if visible is None:
        return installed
    gpus = []
    for name in (part.strip() for part in visible.split(",")):
        known = [g for g in installed if name == g.index or (name and g.uuid.startswith(name))]
        if known:
            gpus.append(Gpu(name, known[0].uuid, known[0].memory_mb))
        elif name.startswith("MIG-"):
            gpus.append(Gpu(name))
        else:
            break  # CUDA ignores everything from the first entry that it does not know.
    return gpus


def pick_gpus(request: str | None, count: int) -> list[int]:
    """Turn a `--gpu` value into positions among `count` visible GPUs."""
    if request == "none" or count == 0:
        return []
    if request == "all":
        return list(range(count))
    indices = [int(index) for index in (request or "0").split(",")]
    if max(indices) >= count:
        raise InputError(
            f"--gpu {request}: there is no GPU {max(indices)}. The visible GPUs are numbered "
            f"{', '.join(map(str, range(count)))}, counting within {_VISIBLE} if it is set."
        )
    return indices


def select_gpus(request: str | None) -> list[Gpu] | None:
    """Hide the other GPUs from CUDA. None means that the driver's tool listed no GPU."""
    installed = [] if request == "none" else _installed_gpus()
    if request != "none" and not installed:
        return None
    chosen: list[Gpu] = []
    current = os.environ.get(_VISIBLE)
    users = _users_visible.get(current, current) if current is not None else None
    if request != "none":
        visible = _visible_gpus(installed, users)
        chosen = [visible[index] for index in pick_gpus(request, len(visible))]
        if users is None:
            os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # nvidia-smi's numbering.
    os.environ[_VISIBLE] = ",".join(gpu.index for gpu in chosen) or "-1"
    _users_visible[os.environ[_VISIBLE]] = users
    return chosen


def cpu_features() -> set[str]:
    """List the CPU's instruction sets. It is empty where the system does not tell."""
    cpuinfo = Path("/proc/cpuinfo")
    return set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()


def choose_kernels(convolutions: bool) -> None:
    """Turn oneDNN on or off, unless the user has. Call it before TensorFlow is imported.

    oneDNN is faster, and off by default on some CPUs. But without AVX-512, TensorFlow 2.22 runs
    each convolution of a single image in oneDNN's reference kernel: 40 s for one ResNet-18 pass.
    """
    features = cpu_features()
    if "avx2" in features:
        safe = "avx512f" in features or not convolutions
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", str(int(safe)))
