"""Checks that a live server gives the export's own answers."""

import numpy as np

from estimator_cls.data.sources import read_encoded
from estimator_cls.estimator.receiver import DEFAULT_SIGNATURE
from estimator_cls.gate import sample_requests
from estimator_cls.gate.export import Export
from estimator_cls.gate.outcomes import Failed, Skipped, fail_if
from estimator_cls.predictors.status import ServingError
from estimator_cls.serving.answers import Tensors
from estimator_cls.serving.client import Client

__all__ = ["grpc_server", "rest_server"]

_REAL_IMAGES = 8


def rest_server(export: Export) -> str:
    """Check that the live server gives the export's answers over REST."""
    return _compare_with(export, str(export.options.server))


def grpc_server(export: Export) -> str:
    """Check that the live server gives the export's answers over gRPC."""
    return _compare_with(export, str(export.options.grpc_server))


def _compare_with(export: Export, address: str) -> str:
    try:
        requests = [(name, call.inputs) for name, call in export.answered.items()]
    except Skipped as reason:  # A gate that was asked for must not pass by being skipped.
        raise Failed(f"there is nothing to compare the server with: {reason}") from None
    files = _image_files(export)
    if files:
        requests.append((DEFAULT_SIGNATURE, {export.image_input: np.array(files, dtype=object)}))
    problems = []
    # No version is named: what matters is what the server's clients get.
    with Client(address, export.options.model_name) as client:
        served = f"version {client.metadata().version} at {address}"
        for name, inputs in requests:
            where = f"{served}, {name}"
            try:
                actual = client.run(name, inputs)
                problems += export.differences(where, export.model.run(name, inputs), actual)
            except ServingError as error:
                problems.append(f"{where}: {error}")
        classifies = bool(files) and "classify" in export.answered
        if classifies and not problems:
            expected = export.model.run("classify", {"inputs": sample_requests.as_examples(files)})
            actual = _as_tensors(client.classify(files), expected)
            problems += export.differences(f"{served}, the Classify call", expected, actual)
    fail_if(problems)
    return f"{served} gives the same answers to {len(requests) + classifies} requests"


def _image_files(export: Export) -> list[bytes]:
    """Some of the user's images if there is data, else synthetic ones; none for other models."""
    try:
        export.image_input  # noqa: B018
    except Skipped:
        return []
    if export.options.data is None:
        noise = np.random.default_rng(1).integers(0, 256, (2, 48, 64, 3))
        return list(sample_requests.as_files(noise))
    examples = export.options.data.select(export.options.split)
    rows = sorted(set(np.linspace(0, len(examples) - 1, _REAL_IMAGES).astype(int).tolist()))
    return [read_encoded(examples[row]) for row in rows]


def _as_tensors(results: list[list[tuple[str, float]]], like: Tensors) -> dict[str, np.ndarray]:
    tensors = {
        "classes": np.array([[label for label, _ in row] for row in results], dtype=object),
        "scores": np.array([[score for _, score in row] for row in results], np.float32),
    }
    return {name: array for name, array in tensors.items() if name in like}
