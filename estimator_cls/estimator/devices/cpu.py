"""What this CPU can do, and so whether TensorFlow should use oneDNN's kernels."""

import os
from pathlib import Path

__all__ = ["choose_kernels", "cpu_features"]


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
