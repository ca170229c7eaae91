"""What `shrink` reaches under a size budget and a latency budget, beside timm's ResNet-18 in ONNX.

    python -m benchmarks.small_models --runs runs/flowers runs/trash --baseline OLD_RUN \\
        --timm resnet18.onnx --page docs/small-models.md

The latency budget is an eighth of the `--baseline` run's SavedModel, timed before each search.
Results go to `--results`, where a later call finds them and runs only what is missing.
"""

import argparse
import json
import re
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np

from estimator_cls import api, start_tensorflow
from estimator_cls.config import Config
from estimator_cls.predictors.comparison import latency_ms
from estimator_cls.predictors.exported import SavedModelPredictor
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.frontier import Frontier
from estimator_cls.runs.model_paths import find_export
from estimator_cls.serving import Client
from estimator_cls.support import atomic
from estimator_cls.support.terminal import log_to_stderr

Result = dict[str, Any]
SEARCHES = {
    "size": "`--max_size_mb 5`, TFLite",
    "latency": "`--max_latency_ms`, ONNX",
}
PEER = "timm ResNet-18, 5 epochs"


def check_answers(file: Path, data: Path, accuracy: float) -> None:
    """Fail unless the file is valid, and `evaluate`, `predict` and the server agree on it."""
    from estimator_cls.serving.server import ModelSource, Server, ServerOptions
    from estimator_cls.serving.validation import validate_export

    assert validate_export(file).passed
    rows = api.predict(file, data, split="test", config=Config())
    right = mean(row.class_name == Path(row.id).parent.name for row in rows)
    assert abs(right - api.evaluate(file, data, config=Config()).accuracy) < 1e-6
    assert abs(right - accuracy) < 1e-6
    options = ServerOptions(grpc_port=None, rest_port=0)
    with Server([ModelSource.from_model("model", file)], options) as server:
        served = Client(server.rest_url).predict(data / row.id for row in rows[::5])
    for row, answer in zip(rows[::5], served, strict=True):
        np.testing.assert_allclose(answer["probabilities"], row.arrays["probabilities"], atol=1e-5)


def search(run: Path, kind: str, baseline: Path, folder: Path) -> Result:
    options: dict[str, Any] = {"max_size_mb": 5, "output": folder / f"{run.name} {kind}.tflite"}
    if kind == "latency":
        with SavedModelPredictor.open(find_export(baseline)) as model:
            # As many rounds as `shrink` gives a candidate at most.
            budget = min(model.latency_ms() for _ in range(6)) / 8
        options = {"max_latency_ms": budget, "output": folder / f"{run.name}.onnx"}
    started = time.monotonic()
    result = api.shrink(run, config=Config(), **options)
    seconds = time.monotonic() - started
    data = RunFolder(run).read_config().data.path
    check_answers(result.path, data, result.test_score)
    frontier = result.frontier.model_dump(mode="json")
    return {"frontier": frontier, "seconds": seconds} | {
        "test": result.test_score,
        "full": result.full_test_score,
    }


def time_peer(file: Path) -> Result:
    import onnxruntime

    session = onnxruntime.InferenceSession(file)
    image = {"image": np.zeros(session.get_inputs()[0].shape, np.float32)}
    return {
        "size_mb": file.stat().st_size / 1e6,
        "ms": latency_ms(lambda: session.run(None, image)),
    }


def markdown(rows: list[list[str]]) -> str:
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def summary(sets: dict[str, Result], peer: Result, performance: str) -> Iterator[list[str]]:
    def row(label: str, cells: list[tuple[float, float, float]]) -> list[str]:
        shown = (f"{score:.1%}, {mb:.1f} MB, {ms:.1f} ms" for score, mb, ms in cells)
        return [label, *shown, f"{mean(cell[0] for cell in cells):.1%}"]

    def cell(result: Result, score: str, model: str) -> tuple[float, float, float]:
        measured = result["frontier"][model]
        return result[score], measured["size_mb"], measured["latency_ms"]

    yield ["", *sets, "Mean"]
    full = row("The full SavedModel", [cell(own["size"], "full", "full") for own in sets.values()])
    yield [re.sub(r", [\d.]+ ms$", "", text) for text in full]  # performance.md has its latency.
    for kind, label in SEARCHES.items():
        yield row(label, [cell(own[kind], "test", "chosen") for own in sets.values()])
    names, line = (
        [text.strip() for text in re.search(pattern, performance)[0].split("|")[2:-1]]
        for pattern in (r"(?<=<!-- comparison -->\n).*", rf"\| {PEER} \|.*")
    )
    scores = {name: float(text.split("%")[0]) / 100 for name, text in zip(names, line, strict=True)}
    if scores.keys() >= sets.keys():
        yield row(f"{PEER}, ONNX", [(scores[name], peer["size_mb"], peer["ms"]) for name in sets])


def candidates(sets: dict[str, Result]) -> Iterator[list[str]]:
    yield ["Data", "Budget", "Model", "MB", "ms", "Validation", "95% interval", "Result", "Seconds"]
    for name, own in sets.items():
        for frontier in (Frontier(**own[kind]["frontier"]) for kind in ("size", "latency")):
            budget = re.sub(r"(\.\d)\d+", r"\1", str(frontier.budget))
            for made, cells in zip(frontier.candidates, frontier.rows()[2:], strict=True):
                yield [name, budget, *cells, f"{made.seconds:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, nargs="+", required=True)
    parser.add_argument("--baseline", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=SEARCHES, default=SEARCHES)
    parser.add_argument("--timm", type=Path, help="From benchmarks/peers/timm_finetune.py export.")
    parser.add_argument("--results", type=Path, default=Path("runs/small_models.json"))
    parser.add_argument("--page", type=Path)
    flags = parser.parse_args()
    log_to_stderr()
    start_tensorflow()
    results = json.loads(flags.results.read_text()) if flags.results.exists() else {}
    for kind in flags.only:
        for run in flags.runs:
            if kind not in (own := results.setdefault(run.name, {})):
                own[kind] = search(run, kind, flags.baseline, flags.results.parent)
                atomic.write_json(flags.results, results)
                print(
                    run.name, kind, own[kind]["test"], f"{own[kind]['seconds']:.0f} s", flush=True
                )
    if flags.page:
        text, performance = flags.page.read_text(), flags.page.with_name("performance.md")
        tables = {
            "summary": summary(results, time_peer(flags.timm), performance.read_text()),
            "frontier": candidates(results),
        }
        for marker, rows in tables.items():
            pattern = rf"(?s)(<!-- {marker} -->\n).*?(<!-- end -->)"
            text = re.sub(pattern, rf"\g<1>{markdown(list(rows))}\2", text)
        atomic.write_text(flags.page, text)


if __name__ == "__main__":
    main()
