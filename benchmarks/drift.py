"""How often `monitor` raises an alarm on batches of 100 photos, changed and unchanged.

    python benchmarks/drift.py --model runs/flowers --data flowers/test --foreign trash/test

For each batch, half of the test photos are drawn to stand for the export's record, and the batch
comes from the other half. So no photo is compared with itself. Making a frame adds noise, which is
a true shift. So batches of frames are compared with a record of one such frame of each photo.
"""

import argparse
import dataclasses
import io
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from estimator_cls.config import DataConfig, SessionConfig
from estimator_cls.data.images.appearance import appearances_of
from estimator_cls.data.images.spec import Conversion
from estimator_cls.data.index import Example
from estimator_cls.data.loading import load_unlabelled
from estimator_cls.data.sampling import spread
from estimator_cls.metrics import drift
from estimator_cls.metrics.scores import Scores
from estimator_cls.predictors.interface import Predictor
from estimator_cls.predictors.labelled import score_examples
from estimator_cls.predictors.opening import open_predictor
from estimator_cls.runs.model_paths import find_model

# Batches drawn from only a few runs would all be one trial, over and over.
BATCH, BATCHES, CHANGED_PHOTOS, RUNS, FRAMES = 100, 200, 120, 40, 10
DICE = np.random.default_rng(0)


def blurred(photo: Image.Image) -> Image.Image:
    return photo.filter(ImageFilter.GaussianBlur(max(photo.size) / 200))


def tinted(photo: Image.Image) -> Image.Image:
    return photo.convert("RGB", (1.1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0.85, 0))


def another_frame(photo: Image.Image) -> Image.Image:
    """Move the camera by up to 1%, change the light by up to 2%, and add noise."""
    # By whole pixels, since resampling would blur the photo, which a camera's next frame does not.
    margin = np.ceil(0.01 * np.array(photo.size)).astype(int)
    corner = DICE.integers(0, margin + 1)
    moved = photo.crop((*corner, *(corner + photo.size - margin)))
    pixels = np.asarray(ImageEnhance.Brightness(moved).enhance(DICE.uniform(0.98, 1.02)))
    return Image.fromarray((pixels + DICE.normal(0, 1, pixels.shape)).clip(0, 255).astype("uint8"))


def photos_in(folder: Path) -> Sequence[Example]:
    return load_unlabelled(DataConfig(path=folder), None, Conversion())


def changed(
    examples: Sequence[Example], change: Callable[[Image.Image], Image.Image], folder: Path
) -> Sequence[Example]:
    folder.mkdir()
    for at, example in enumerate(examples):
        photo = Image.open(io.BytesIO(Path(example.source.path).read_bytes())).convert("RGB")
        change(photo).save(folder / f"{at:04}.jpg", quality=92)
    return photos_in(folder)


def measured(
    examples: Sequence[Example], predictor: Predictor
) -> tuple[Scores, np.ndarray, np.ndarray]:
    labelled = [dataclasses.replace(e, label_names=predictor.class_names[:1]) for e in examples]
    looks, layouts = appearances_of(examples, predictor.info["image_size"])
    return score_examples(predictor, labelled, "Answering", 8), looks, layouts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--model", "--data", "--foreign"):
        parser.add_argument(name, type=Path, required=True)
    flags = parser.parse_args()
    own, foreign = photos_in(flags.data), photos_in(flags.foreign)
    sources = DICE.permutation(len(own))[:CHANGED_PHOTOS]
    with (
        tempfile.TemporaryDirectory() as folder,
        open_predictor(find_model(flags.model), SessionConfig()) as predictor,
    ):
        originals = [own[at] for at in sources]
        kinds = {
            "own": own,
            "filmed": changed(own, another_frame, Path(folder, "filmed")),
            "blurred": changed(originals, blurred, Path(folder, "blurred")),
            "tinted": changed(originals, tinted, Path(folder, "tinted")),
            "frames": changed(originals[:RUNS] * FRAMES, another_frame, Path(folder, "frames")),
            "foreign": [foreign[at] for at in spread(len(foreign), BATCH // 2)],
        }
        scores, looks, layouts = measured([e for kind in kinds.values() for e in kind], predictor)
    ends = np.cumsum([len(kind) for kind in kinds.values()])
    rows = dict(zip(kinds, np.split(np.arange(ends[-1]), ends[:-1]), strict=True))

    def drawn(pool: np.ndarray, count: int = BATCH) -> np.ndarray:
        return DICE.permutation(pool)[:count]

    def is_alarm(recorded: np.ndarray, batch: np.ndarray) -> bool:
        distance = drift.scene_distance(layouts[recorded])
        usual = drift.usual_images("test", scores.subset(recorded), looks[recorded], distance, None)
        scenes = batch[drift.one_for_each_scene(layouts[batch], distance)]
        given = dict(zip(predictor.class_names, scores.predicted[scenes].T, strict=True))
        return bool(
            drift.shifts(usual, drift.measures_of(scores.subset(scenes), looks[scenes]), given)
        )

    alarms, runs, filmed = [], rows["frames"].reshape(FRAMES, RUNS).T, rows["filmed"]
    for _ in range(BATCHES):
        recorded = drawn(np.setdiff1d(rows["own"], sources), len(own) // 2)
        others = np.setdiff1d(rows["own"], recorded)
        some_runs = drawn(runs, BATCH // FRAMES // 2).ravel(), filmed[drawn(others, BATCH // 2)]
        some_foreign = drawn(rows["foreign"], BATCH // 5), drawn(others, BATCH * 4 // 5)
        batches = {
            "Unchanged": (recorded, drawn(others)),
            "Runs of 10 frames": (filmed[recorded], drawn(runs, BATCH // FRAMES).ravel()),
            "Half in runs": (filmed[recorded], np.concatenate(some_runs)),
            "Blurred": (recorded, drawn(rows["blurred"])),
            "Tinted": (recorded, drawn(rows["tinted"])),
            "A fifth foreign": (recorded, np.concatenate(some_foreign)),
        }
        alarms += [is_alarm(*pair) for pair in batches.values()]
    rates = np.reshape(alarms, (BATCHES, -1)).mean(axis=0)
    print(", ".join(f"{name} {rate:.1%}" for name, rate in zip(batches, rates, strict=True)))


if __name__ == "__main__":
    main()
