"""Compares each family's features with those of its PyTorch reference, in timm or transformers.

    python benchmarks/parity.py --peer_python .venv-peers/bin/python

Prints the largest difference as a share of the largest feature. Exits with status 1 above 1e-4.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from estimator_cls.estimator.devices.startup import start_tensorflow

TOLERANCE = 1e-4


def difference(case: Path) -> float:
    import tensorflow as tf

    from estimator_cls.backbones.lookup import find_network
    from estimator_cls.backbones.network import BuildOptions

    stored = np.load(case)
    network, pixels = find_network(str(stored["network"])), stored["pixels"]
    blocks = network.build_blocks(BuildOptions(pixels.shape[1:3], load_weights=True))
    widths, features = [], tf.constant(pixels)
    for block in blocks:
        features = block(features, training=False)
        widths.append(features.shape[-1])
    network.check_taps(widths)
    return float(np.abs(features - stored["features"]).max() / np.abs(stored["features"]).max())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer_python", required=True)
    parser.add_argument("cases", nargs="*", help="The default is all.")
    flags = parser.parse_args()
    start_tensorflow()
    worst = 0.0
    with tempfile.TemporaryDirectory() as folder:
        script = Path(__file__).parent / "peers/reference_features.py"
        subprocess.run([flags.peer_python, script, folder, *flags.cases], check=True)
        for case in sorted(Path(folder).glob("*/case.npz")):
            found = difference(case)
            print(f"{case.parent.name:24} {found:.1e}", flush=True)
            worst = max(worst, found)
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
