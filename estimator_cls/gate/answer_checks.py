"""Checks on the outputs of any export, whether or not it is an image classifier."""

from collections.abc import Iterator

import numpy as np

from estimator_cls.gate import sample_requests
from estimator_cls.gate.export import Export, SampleCall
from estimator_cls.gate.outcomes import Skipped, fail_if, listed
from estimator_cls.predictors.status import ServingError
from estimator_cls.serving.answers import ANSWERS_FILE, Tensors, read_answers

__all__ = [
    "batch_dimension",
    "batch_sizes",
    "finite",
    "recorded_answers",
    "requests",
    "text_outputs",
]

_ROWS_RUN_ALONE = 8


def requests(export: Export) -> str:
    """Check that each signature answers a sample request."""
    calls = {name: call for name, call in export.sample_calls.items() if not call.inconclusive}
    fail_if(f"{name}: {call.error}" for name, call in calls.items() if call.error)
    untried = [name for name in export.signatures if name not in calls]
    note = f"no valid input could be guessed for {listed(untried)}; a warm-up file would give one"
    if not calls:
        raise Skipped(note if untried else "there are no signatures")
    return f"{', '.join(calls)} answered" + (f"; {note}" if untried else "")


def finite(export: Export) -> str:
    """Check that no output holds NaN or infinity."""
    fail_if(
        f"{name}: {key} holds NaN or infinity"
        for name, call in export.answered.items()
        for key, array in call.outputs.items()
        if array.dtype.kind in "fc" and not np.isfinite(array).all()
    )
    return "no NaN or infinity"


def text_outputs(export: Export) -> str:
    """Check that string outputs are UTF-8, unless their names end in `_bytes`."""
    fail_if(
        f"{name}: {key} is not UTF-8, so the REST reply would not be either"
        for name, call in export.answered.items()
        for key, array in call.outputs.items()
        if array.dtype == object and not key.endswith("_bytes") and not all(map(_utf8, array.flat))
    )
    return "string outputs are UTF-8, or are named *_bytes"


def batch_dimension(export: Export) -> str:
    """Check that each signature takes any batch size, and gives one row for each input row."""
    fail_if(
        f"{name}: {problem}"
        for name, call in export.answered.items()
        for problem in _batch_problems(export, name, call)
    )
    return "every output has one row for each input row"


def batch_sizes(export: Export) -> str:
    """Check that a row gets the same answer alone as in a batch."""
    problems, compared = [], []
    for name, call in export.answered.items():
        batch = sample_requests.as_batch(call.inputs)
        if batch is None or any(_batch_problems(export, name, call)):
            continue
        together = export.model.run(name, batch)
        rows = min(_rows(batch), _ROWS_RUN_ALONE)
        alone = [export.model.run(name, _sliced(batch, row, row + 1)) for row in range(rows)]
        for row, outputs in enumerate(alone):
            where = f"{name}, row {row} alone against in a batch of {_rows(batch)}"
            # NaN differs from itself, and has a check of its own.
            expected = _nan_to_zero(_sliced(together, row, row + 1))
            problems += export.differences(where, expected, _nan_to_zero(outputs))
        compared.append(name)
    fail_if(problems)
    if not compared:
        raise Skipped("no signature takes batches")
    return f"1 and N agree for {', '.join(compared)}"


def recorded_answers(export: Export) -> str:
    """Check that the export still gives the answers that the trainer recorded."""
    if not (export.path / ANSWERS_FILE).exists():
        export.require_if_ours(ANSWERS_FILE)
        raise Skipped("the export has no answers recorded by the trainer")
    problems, compared = [], []
    for name, (_, expected) in read_answers(export.path).items():
        if name not in export.signatures:
            problems.append(f"the signature {name} is gone")
        elif name in export.answered:
            problems += export.differences(name, expected, export.answered[name].outputs)
            compared.append(name)
    fail_if(problems)
    if not compared:
        raise Skipped("no recorded signature gave an answer")
    return f"{', '.join(compared)} within {export.options.tolerance:g} of the trainer's"


def _batch_problems(export: Export, name: str, call: SampleCall) -> Iterator[str]:
    batch = sample_requests.as_batch(call.inputs)
    if batch is None:
        yield "the inputs have no common first dimension"
        return
    for key, info in export.signatures[name].inputs.items():
        if info.tensor_shape.dim and info.tensor_shape.dim[0].size >= 0:
            yield f"the input {key} is fixed to batches of {info.tensor_shape.dim[0].size}"
            return
    # Two sizes, since a constant output may match one of them by chance.
    for inputs in (batch, _sliced(batch, 0, 1)):
        try:
            outputs = export.model.run(name, inputs)
        except ServingError as error:
            yield f"a batch of {_rows(inputs)} fails: {error}"
            return
        for key, array in outputs.items():
            if array.shape[:1] != (_rows(inputs),):
                yield f"{key} has the shape {list(array.shape)} for a batch of {_rows(inputs)}"


def _rows(tensors: Tensors) -> int:
    return len(next(iter(tensors.values())))


def _sliced(tensors: Tensors, start: int, stop: int) -> Tensors:
    return {name: array[start:stop] for name, array in tensors.items()}


def _nan_to_zero(tensors: Tensors) -> Tensors:
    return {name: np.nan_to_num(array) for name, array in tensors.items()}


def _utf8(text: bytes) -> bool:
    return text.decode(errors="ignore").encode() == text
