"""Images and examples for the tests of the audit, the heat maps and the report."""

import numpy as np
from PIL import Image

from estimator_cls.data.index import Example, Source

MARKUP, SUNFLOWER, FORMULA = "<img src=x onerror=alert(1)>", "向日葵", "=1+1; b"
TINTS = {MARKUP: (190, 70, 70), SUNFLOWER: (190, 180, 60), FORMULA: (70, 90, 190)}


def scene(seed, tint=(128, 128, 128), size=(128, 96)):
    """Blotches at two scales, which survive resizing as a photo's shapes do."""
    random = np.random.default_rng(seed)
    layers = [
        Image.fromarray(random.normal(0, 22, shape).astype("float32")).resize(size)
        for shape in ((4, 5), (12, 16))
    ]
    light = sum(map(np.asarray, layers))[..., None]
    return Image.fromarray((tint + light).clip(0, 255).astype("uint8"))


def example(number, labels, names=()):
    """One whose file does not exist."""
    return Example(f"{number}.png", tuple(labels), f"{number}", 8, 8, Source("gone"), tuple(names))
