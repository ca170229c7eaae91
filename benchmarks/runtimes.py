"""How often the code in docs/runtimes.md gives the server's decision, without this package.

    make .venv-runtimes/.installed
    python benchmarks/runtimes.py --model runs/trash --images trash/test whole.onnx whole.tflite

The first image is also enlarged to 12 megapixels, with a sensor's noise, and stored on its side.
"""

import argparse
import json
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from estimator_cls.config import SessionConfig
from estimator_cls.predictors.opening import open_predictor
from estimator_cls.runs.model_paths import find_model

ROOT = Path(__file__).absolute().parents[1]
PYTHON = ROOT / ".venv-runtimes/bin/python"
# By a file's ending, each way to run it with the manual's blocks of code that it takes.
WAYS = {
    ".onnx": {"ONNX Runtime": ["onnx"]},
    ".tflite": {
        "LiteRT with Pillow": ["litert"],
        "LiteRT with OpenCV": ["litert", "opencv"],
        "MediaPipe": ["litert", "mediapipe"],
    },
}
ANSWER_FROM_HEADS = """
def answer(path):
    found = {name: sorted(head, key=lambda c: c.index) for name, head in heads(path).items()}
    assert [category.category_name for category in found["predicted"]] == list(labels)
    return {name: np.array([category.score for category in head]) for name, head in found.items()}
"""
ANSWER_ALL = """
import importlib.util, json, sys
assert not any(map(importlib.util.find_spec, ("estimator_cls", "tensorflow")))
rows = map(answer, json.load(sys.stdin))
print(json.dumps([{name: value.tolist() for name, value in row.items()} for row in rows]))
"""


class Agreement(NamedTuple):
    way: str
    # For each photo: whether the classes and `unknown` are the server's, and how far off the
    # probabilities are. The large photo is the last.
    is_same: np.ndarray
    differences: np.ndarray


def enlarged(photo: Path, to: Path) -> Path:
    upright = Image.open(photo).convert("RGB")
    scale = (12e6 / upright.width / upright.height) ** 0.5
    pixels = np.asarray(upright.resize([round(side * scale) for side in upright.size]))
    noisy = pixels + np.random.default_rng(0).integers(-6, 7, pixels.shape, np.int16)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(noisy.clip(0, 255).astype(np.uint8))).save(to, quality=90, exif=exif)
    return to


def code_blocks() -> dict[str, str]:
    page = (ROOT / "docs/runtimes.md").read_text("utf-8")
    return dict(re.findall(r"(?s)<!-- runtime: (\w+) -->\n```python\n(.*?)```", page))


def program(blocks: Sequence[str], file: Path, photo: Path) -> str:
    text = "".join(code_blocks()[name] for name in blocks).replace('"photo.jpg"', repr(str(photo)))
    text = re.sub(r'"\w+\.(onnx|tflite)"', lambda _: repr(str(file)), text)
    return text + ANSWER_FROM_HEADS * ("mediapipe" in blocks) + ANSWER_ALL


def agreements(model: Path, files: Sequence[Path], photos: Sequence[Path]) -> Iterator[Agreement]:
    with tempfile.TemporaryDirectory() as folder:
        photos = [*photos, enlarged(photos[0], Path(folder, "large.jpg"))]
        with open_predictor(find_model(model), SessionConfig()) as server:
            served = [server.run([photo.read_bytes()]) for photo in photos]
            probabilities = np.concatenate([row["probabilities"] for row in served])
            predicted = server.rule.predicted(probabilities)
        unknown = np.ravel([row.get("unknown", 0) for row in served])
        for file in files:
            for way, blocks in WAYS[file.suffix].items():
                command = [PYTHON, "-I", "-c", program(blocks, file, photos[0])]
                printed = subprocess.check_output(
                    command, input=json.dumps([*map(str, photos)]), text=True
                )
                rows = json.loads(printed.splitlines()[-1])
                is_same = (predicted == [row["predicted"] for row in rows]).all(axis=1)
                is_same &= unknown == np.ravel([row.get("unknown", 0) for row in rows])
                differences = np.abs(probabilities - [row["probabilities"] for row in rows])
                yield Agreement(way, is_same, differences.max(axis=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("files", type=Path, nargs="+")
    flags = parser.parse_args()
    photos = sorted(flags.images.rglob("*.jpg"))
    print("| Way | Same decision | Largest difference | 12 megapixels |\n|---|---|---|---|")
    for way, is_same, differences in agreements(flags.model, flags.files, photos):
        usual = f"{is_same[:-1].sum()} of {len(photos)} | {differences[:-1].max():.1g}"
        large = f"{'same' if is_same[-1] else 'other'}, {differences[-1]:.1g}"
        print(f"| {way} | {usual} | {large} |", flush=True)


if __name__ == "__main__":
    main()
