"""Test accuracy from the labels that `review` asks for, against as many random ones.

    python benchmarks/labelling.py flowers trash grocery

Each data set has class folders under train/ and test/. A simulated person answers the page's
questions with the folders' labels, one photo each, those of its random sample included. Each seed
hides another tenth of the photos. Both sides are scored with the page's own quick model.
"""

import argparse
import dataclasses
from pathlib import Path

import numpy as np

from estimator_cls.analysis.audit.data_audit import cached_features, load_audited
from estimator_cls.config import load_config
from estimator_cls.data.index import Example
from estimator_cls.reviewing.embedding import Embedded, extractor_for
from estimator_cls.reviewing.label_table import Answer, Row
from estimator_cls.reviewing.learner import QuickModel, points_of
from estimator_cls.reviewing.photos import RANDOM_SHARE, Photo
from estimator_cls.reviewing.questions import to_label
from estimator_cls.reviewing.standing import Standing


def asked_for(
    pool: list[Example], readouts: list[np.ndarray], count: int, dice: np.random.Generator
) -> list[int]:
    picks = np.where(dice.random(len(pool)) < RANDOM_SHARE, "random", "page")
    photos = [
        Photo(dataclasses.replace(example, labels=(), label_names=()), Row(pick=pick))
        for example, pick in zip(pool, picks.tolist(), strict=True)
    ]
    embedded, rows, asked = Embedded(readouts, points_of(readouts), np.arange(len(pool))), {}, []
    while len(asked) < count:
        for question in to_label(Standing(photos, rows, embedded)):
            at = question.photos[0]
            answer = Answer(pool[at].label_names[0], "person")
            rows[pool[at].id] = photos[at].blank_row._replace(answer=answer)
            asked.append(at)
    return asked[:count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--labels", type=int, default=100)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--split", default="test", help="Use val to choose among methods.")
    flags = parser.parse_args()
    print("| Set | The page's | Random | Gain |\n|---|---|---|---|")
    for data in flags.data:
        config = load_config(overrides={"data.path": data})
        index = load_audited(config)
        train, scored = index.splits["train"], index.splits[flags.split]
        examples = [*train, *scored]
        extractor = extractor_for(dataclasses.replace(index, splits={"train": train}), None, config)
        readouts = [read(np.arange(len(examples))) for read in cached_features(extractor, examples)]
        points, truth = points_of(readouts), np.array([e.labels[0] for e in examples])
        accuracies = []
        for dice in map(np.random.default_rng, range(flags.seeds)):
            pool = dice.permutation(len(train))[: round(0.9 * len(train))]
            shown = [train[at] for at in pool], [features[pool] for features in readouts]
            for chosen in (pool[asked_for(*shown, flags.labels, dice)], pool[: flags.labels]):
                model = QuickModel(points[chosen], truth[chosen], len(index.class_names), chosen)
                answers = model.answers(points[len(train) :]).argmax(axis=1)
                accuracies.append(100 * np.mean(answers == truth[len(train) :]))
        ours, random = np.reshape(accuracies, (-1, 2)).mean(axis=0)
        print(f"| {data.name} | {ours:.1f}% | {random:.1f}% | {ours - random:+.1f} |", flush=True)


if __name__ == "__main__":
    main()
