"""Writes multi-label 2x2 collages of single-label photos. Each split draws from its own photos.

    python benchmarks/collages.py flowers collages

`collages/collages.csv` is a manifest to train on. `tiles.json` has each image's four classes, row
by row.
"""

import argparse
import random
from pathlib import Path

from PIL import Image, ImageOps

from estimator_cls.support import atomic

COUNTS = {"train": 400, "val": 100, "test": 200}
TILE = 224


def collage(files: list[Path]) -> Image.Image:
    sheet = Image.new("RGB", (2 * TILE, 2 * TILE))
    for position, file in enumerate(files):
        with Image.open(file) as photo:
            tile = ImageOps.fit(photo.convert("RGB"), (TILE, TILE))
        sheet.paste(tile, (position % 2 * TILE, position // 2 * TILE))
    return sheet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="class folders under train/, val/ and test/")
    parser.add_argument("output", type=Path)
    flags = parser.parse_args()
    dice, rows, tiles = random.Random(0), ["path,labels,split\n"], {}
    for split, count in COUNTS.items():
        photos = {d.name: sorted(d.iterdir()) for d in sorted((flags.photos / split).iterdir())}
        for number in range(count):
            name, classes = f"{split}/{number:03}.jpg", dice.choices(list(photos), k=4)
            with atomic.replacing(flags.output / name, durable=False) as file:
                collage([dice.choice(photos[c]) for c in classes]).save(file, quality=92)
            rows.append(f"{name},{';'.join(sorted(set(classes)))},{split}\n")
            tiles[name] = classes
    atomic.write_text(flags.output / "collages.csv", "".join(rows))
    atomic.write_json(flags.output / "tiles.json", tiles)


if __name__ == "__main__":
    main()
