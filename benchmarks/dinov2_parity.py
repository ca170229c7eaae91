"""Compares our DINOv2 embeddings with those of `transformers`, at each size that a preset uses.

python benchmarks/dinov2_parity.py --images flowers/val --peer_python .venv-peers/bin/python
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from estimator_cls.config.presets import PRESETS
from estimator_cls.estimator.devices.startup import start_tensorflow

TOLERANCE, IMAGES = 1e-3, 4


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--peer_python", required=True)
    flags = parser.parse_args()
    start_tensorflow()
    import tensorflow as tf

    from estimator_cls.backbones.catalogue import NETWORKS
    from estimator_cls.config import load_config
    from estimator_cls.models.classifier import Classifier
    from estimator_cls.models.spec import ModelSpec

    photos = [Image.open(p).convert("RGB") for p in sorted(flags.images.rglob("*.jpg"))[:IMAGES]]
    sizes = sorted({s for p in PRESETS.values() for s in (p.cpu_image_size, p.gpu_image_size)})
    pixels = {str(s): np.array([p.resize((s, s)) for p in photos], np.float32) for s in sizes}
    with tempfile.TemporaryDirectory() as folder:
        files = [f"{folder}/pixels.npz", f"{folder}/embeddings.npz"]
        np.savez(files[0], **pixels)
        script = Path(__file__).parent / "peers/dinov2_reference.py"
        subprocess.run([flags.peer_python, script, *files], check=True)
        reference = dict(np.load(files[1]))

    worst = 0.0
    for size in sizes:
        config = load_config(overrides={"model.image_size": size})
        classifier = Classifier(ModelSpec.from_config(config, NETWORKS["dinov2_small"], "ab"))
        embed = tf.function(classifier.run, autograph=False)
        ours = embed(tf.constant(pixels[str(size)]), 0, classifier.full_depth)
        worst = max(worst, difference := float(np.abs(ours - reference[str(size)]).max()))
        print(f"{size} px: largest difference {difference:.1e}")
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
