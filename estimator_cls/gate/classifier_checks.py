"""Checks that an image classifier's label file and signatures agree with each other."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from estimator_cls.estimator.receiver import DEFAULT_SIGNATURE
from estimator_cls.gate import sample_requests
from estimator_cls.gate.export import Export
from estimator_cls.gate.outcomes import Failed, Skipped, fail_if, listed
from estimator_cls.metrics.decision import DecisionRule
from estimator_cls.runs.manifest import LABELS_FILE, read_labels
from estimator_cls.serving import example_api
from estimator_cls.serving.answers import Tensors

__all__ = ["decision", "labels", "signatures_agree"]

# Flat images look the same after any resize or crop, so a file and its pixels must agree.
_COLOURS = np.array([[230, 40, 20], [30, 200, 60], [10, 50, 240], [128, 128, 128], [0, 0, 0]])


def labels(export: Export) -> str:
    """Check that the label file matches the outputs."""
    ours = "output_names" in export.info
    if not (export.path / LABELS_FILE).exists():
        if ours:
            raise Failed(f"{LABELS_FILE} is missing")
        raise Skipped("the export has no label file")
    names = read_labels(export.path)
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise Failed(f"{LABELS_FILE} repeats {listed(map(repr, repeated))}")
    outputs = [export.canonical(call.outputs) for call in export.answered.values()]
    if not any({"probabilities", "scores"} & set(answer) for answer in outputs):
        raise Skipped("no output is named probabilities or scores")
    fail_if(problem for answer in outputs for problem in _label_problems(names, answer, ours))
    return f"{len(names)} classes, as in the outputs"


def decision(export: Export) -> str:
    """Check that `unknown` and the chosen class follow the rules that the manifest states."""
    info, rule = export.info, DecisionRule.stored_in(export.info)
    if "unknown_rate" not in info and not rule.positives:
        raise Skipped("the export has no `unknown` output, and no threshold for positive classes")
    problems = []
    for name in sorted(export.answered.keys() & {DEFAULT_SIGNATURE, "pixels"}):
        given = export.canonical(export.answered[name].outputs)
        if "unknown_rate" in info and not {"unknown", "novelty"} <= given.keys():
            problems.append(f"{name} lacks unknown or novelty")
            continue
        expected = {key: given[key] for key in given.keys() & {"probabilities", "novelty"}}
        if "unknown_rate" in info:
            expected["unknown"] = given["novelty"] > 1
        if rule.positives:
            expected["class_ids"] = rule.class_ids(given["probabilities"])
        problems += export.differences(name, expected, {key: given[key] for key in expected})
    fail_if(problems)
    rate = info.get("unknown_rate")
    rules = [f"unknown is set for {rate:.1%} of images like the training ones"] if rate else []
    rules += [f"positive from {info['positive_threshold']:.3g}"] if rule.positives else []
    return ", and ".join(rules)


def signatures_agree(export: Export) -> str:
    """Check that `pixels`, `classify` and `inspect` agree with the default signature."""
    image_input = export.image_input
    others = [name for name in ("pixels", "classify", "inspect") if name in export.answered]
    if not others or DEFAULT_SIGNATURE not in export.answered:
        raise Skipped(f"there is no signature to compare {DEFAULT_SIGNATURE} with")
    size = (32, 32)
    if "pixels" in others:
        (sample,) = export.answered["pixels"].inputs.values()
        size = sample.shape[1:3]
    pixels = np.broadcast_to(_COLOURS[:, None, None], (len(_COLOURS), *size, 3))
    files = sample_requests.as_files(pixels)
    if export.answered[DEFAULT_SIGNATURE].inputs[image_input].ndim != 1:
        raise Skipped(f"{DEFAULT_SIGNATURE} does not take a list of files")
    default = export.canonical(export.model.run(DEFAULT_SIGNATURE, {image_input: files}))
    if not np.isfinite(default["probabilities"]).all():
        raise Failed(f"{DEFAULT_SIGNATURE} answers NaN or infinity for an image of one colour")

    def run(signature: str, value: np.ndarray) -> Tensors:
        inputs = dict.fromkeys(export.signatures[signature].inputs, value)
        return export.canonical(export.model.run(signature, inputs))

    problems = []
    if "pixels" in others:
        answer = run("pixels", pixels.astype(np.float32))
        problems += export.differences(f"pixels against {DEFAULT_SIGNATURE}", default, answer)
    if "classify" in others:
        example_api.check_classify_signature(export.signatures["classify"])
        answer = run("classify", sample_requests.as_examples(list(files)))
        example_api.classification_result(answer, len(files))
        problems += export.differences(
            f"classify against {DEFAULT_SIGNATURE}",
            {"scores": default["probabilities"]},
            {key: value for key, value in answer.items() if key == "scores"},
        )
    if "inspect" in others:
        inspected = run("inspect", files)
        logits = inspected.get("logits")
        if export.info.get("has_peak") and not _peaks_fit_maps(export, default, inspected, size):
            problems.append(f"inspect: heat_map is not highest at {DEFAULT_SIGNATURE}'s peak")
        if logits is None or not _same_order(export, logits, default):
            problems.append(
                f"inspect: logits do not rank as {DEFAULT_SIGNATURE}'s probabilities do"
            )
    fail_if(problems)
    return f"{', '.join(others)} agree with {DEFAULT_SIGNATURE}"


def _label_problems(names: list[str], outputs: Tensors, in_label_order: bool) -> Iterator[str]:
    for key in ("probabilities", "scores"):
        if key in outputs and outputs[key].shape[-1:] != (len(names),):
            shape = list(outputs[key].shape)
            yield f"{LABELS_FILE} has {len(names)} classes, but {key} has the shape {shape}"
            return
    pairs: list[tuple[int, bytes]] = []
    if {"class_ids", "class_names"} <= set(outputs):
        pairs += zip(outputs["class_ids"].flat, outputs["class_names"].flat, strict=False)
    if in_label_order and "classes" in outputs:  # Another exporter may sort each row by score.
        pairs += enumerate(outputs["classes"][0])
    for index, name in pairs:
        listed_name = names[index] if 0 <= index < len(names) else None
        answered = name.decode(errors="replace") if isinstance(name, bytes) else name
        if answered != listed_name:
            yield f"class {index} is {answered!r} in the graph and {listed_name!r} in {LABELS_FILE}"


def _peaks_fit_maps(
    export: Export, default: Tensors, inspected: Tensors, size: tuple[int, ...]
) -> bool:
    """Tell whether each peak lies in a highest cell of its map, for photos of the input's size."""
    if "peak" not in default or "heat_map" not in inspected:
        return False
    maps, kept = inspected["heat_map"], export.info["preprocessing"]["crop_fraction"]
    shares = (default["peak"][:, ::-1] / size - 0.5) / kept + 0.5
    rows, columns = (shares * maps.shape[1:]).astype(int).clip(0, np.subtract(maps.shape[1:], 1)).T
    slack = 2 * export.options.tolerance * np.abs(maps).max(initial=1)
    return bool((maps[np.arange(len(maps)), rows, columns] >= maps.max(axis=(1, 2)) - slack).all())


def _same_order(export: Export, logits: np.ndarray, default: Tensors) -> bool:
    """Tell whether logits rank as the probabilities do. Calibration keeps their order."""
    probabilities = default["probabilities"]
    if logits.shape != probabilities.shape:
        return False
    if "predicted" in default:  # Each class has its own sigmoid, so compare across images.
        logits, probabilities = logits.T, probabilities.T
    ranked = np.take_along_axis(probabilities, np.argsort(logits, axis=1), axis=1)
    return bool((np.diff(ranked, axis=1) >= -2 * export.options.tolerance).all())
