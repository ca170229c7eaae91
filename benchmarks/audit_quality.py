"""Plants wrong labels and copies in a data set, and counts how many the audit finds.

    python benchmarks/audit_quality.py flowers

The data is class folders under train/, val/ and test/. Nothing in it is changed.
"""

import argparse
import contextlib
import csv
import io
import json
import random
import tempfile
from collections import Counter
from pathlib import Path

from PIL import Image

from estimator_cls import audit
from estimator_cls.analysis.audit.findings import find_copies
from estimator_cls.config import Config, load_config
from estimator_cls.data.loading import load_data
from estimator_cls.features.copies import Fingerprints

NOISE = 0.05
COPIES_OF_EACH_KIND = 30
# The new size from the old, the format and the quality.
KINDS = {
    "JPEG 30": (lambda w, h: (w, h), "jpeg", 30),
    "PNG": (lambda w, h: (w, h), "png", 0),
    "WebP 50": (lambda w, h: (w, h), "webp", 50),
    "half size": (lambda w, h: (w // 2, h // 2), "jpeg", 70),
    "quarter size": (lambda w, h: (w // 4, h // 4), "jpeg", 70),
    "1.7 times": (lambda w, h: (int(w * 1.7), int(h * 1.7)), "jpeg", 80),
    "stretched to 224": (lambda w, h: (224, 224), "jpeg", 80),
}

Row = tuple[str, str, str]


def write_manifest(rows: list[Row], path: Path) -> Path:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label", "split"), *rows])
    return path


def label_errors(rows: list[Row], seed: int, work: Path, network: list[str]) -> str:
    dice, classes, rows = random.Random(seed), sorted({row[1] for row in rows}), list(rows)
    truth = {}
    for at in dice.sample(range(len(rows)), round(NOISE * len(rows))):
        path, truth[rows[at][0]], split = rows[at]
        rows[at] = (path, dice.choice([c for c in classes if c != truth[path]]), split)
    manifest, output = write_manifest(rows, work / "noisy.csv"), work / "findings.json"
    with contextlib.redirect_stdout(io.StringIO()):
        assert audit.main(["--data", str(manifest), "--output", str(output), *network]) == 0
    issues = json.loads(output.read_bytes())["label_issues"]
    found = [issue for issue in issues[: len(truth)] if issue["id"] in truth]
    restored = sum(issue["suggested"] == truth[issue["id"]] for issue in found)
    return (
        f"{len(found)} of {len(truth)} in the top {NOISE:.0%}, {restored} with the old label "
        f"suggested; {sum(issue['id'] in truth for issue in issues)} among all {len(issues)} listed"
    )


def copy_groups(rows: list[Row], work: Path) -> list[set[str]]:
    manifest = write_manifest(rows, work / "copies.csv")
    config = load_config(overrides={"data.path": manifest}, base=Config())
    findings = find_copies(load_data(config.data), Fingerprints(config))
    return [{findings.examples[at].source.path for at in g} for g in findings.duplicates or ()]


def planted_copies(rows: list[Row], work: Path) -> None:
    train = [row for row in rows if row[2] == "train"]
    originals = iter(random.Random(0).sample(train, COPIES_OF_EACH_KIND * len(KINDS)))
    planted, added = {}, []
    for kind, (resized, file_format, quality) in KINDS.items():
        for number in range(COPIES_OF_EACH_KIND):
            path, label, _ = next(originals)
            copy = work / f"{kind} {number}.{file_format}"
            with Image.open(path) as image:
                image.convert("RGB").resize(resized(*image.size)).save(copy, quality=quality)
            added.append((str(copy), label, ("train", "val", "test")[number % 3]))
            planted[frozenset([path, str(copy)])] = kind
    groups = copy_groups(rows + added, work)
    found = Counter(kind for pair, kind in planted.items() if any(pair <= g for g in groups))
    for kind in KINDS:
        print(f"Copies, {kind}: {found[kind]} of {COPIES_OF_EACH_KIND} found")
    print(f"Groups that were not planted: {sum(frozenset(g) not in planted for g in groups)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--network")
    parser.add_argument("--seeds", type=int, default=3)
    flags = parser.parse_args()
    files = sorted(flags.data.absolute().glob("*/*/*"))
    rows = [(str(file), file.parent.name, file.parent.parent.name) for file in files]
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        print(
            f"Groups of copies among the {len(rows)} given images: {len(copy_groups(rows, work))}"
        )
        planted_copies(rows, work)
        train = [row for row in rows if row[2] == "train"]
        network = ["--network", flags.network] if flags.network else []
        for seed in range(flags.seeds):
            print(f"Changed labels, seed {seed}: {label_errors(train, seed, work, network)}")


if __name__ == "__main__":
    main()
