"""What stands between a written SavedModel and its version number."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from estimator_cls.errors import RunError
from estimator_cls.estimator.signatures import Signatures
from estimator_cls.predictors.graph_model import GraphModel
from estimator_cls.predictors.status import ServingError
from estimator_cls.serving.answers import Tensors, compare, write_answers
from estimator_cls.serving.warmup import write_warmup

__all__ = ["Verifier"]


class Verifier:
    """Runs an export in a graph-mode session, as the server would.

    Compiling the graph is most of the work, so the session is kept for later versions with the
    same `saved_model.pb`. Their variables are still restored from their own files.
    """

    def __init__(self, tolerance: float) -> None:
        self._tolerance = tolerance
        self._model: GraphModel | None = None
        self._graph_file = b""

    def record_and_verify(self, folder: Path, signatures: Signatures) -> None:
        """Add the warm-up file and the trainer's answers, and refuse an export that differs."""
        samples = {name: receiver.samples() for name, receiver in signatures.receivers.items()}
        cases = list(samples.items()) + [
            (name, receiver.arrays(receiver.check_inputs))
            for name, receiver in signatures.receivers.items()
            if receiver.check_inputs is not None
        ]
        refusal = f"The export to {folder.parent} was not published"
        with ThreadPoolExecutor(1) as background:
            served = background.submit(self._serve, folder, cases)
            expected = [signatures.answer(name, inputs) for name, inputs in cases]
        try:
            answers = served.result()
        except ServingError as error:
            raise RunError(f"{refusal}: it does not run in graph mode ({error}).") from error
        for (name, _), wanted, given in zip(cases, expected, answers, strict=True):
            if differences := compare(wanted, given, self._tolerance):
                raise RunError(
                    f"{refusal}: its signature {name} does not give the trainer's answers "
                    f"({'; '.join(differences)}). Check the model for randomness or "
                    "non-finite values in PREDICT mode."
                )
        write_warmup(folder, samples)
        recorded = {name: (samples[name], expected[at]) for at, name in enumerate(samples)}
        write_answers(folder, recorded)

    def _serve(self, folder: Path, cases: Sequence[tuple[str, Tensors]]) -> list[Tensors]:
        graph_file = (folder / "saved_model.pb").read_bytes()
        if self._model and graph_file == self._graph_file:
            self._model.reload(folder)
        else:
            self.close()
            self._model, self._graph_file = GraphModel(folder), graph_file
        with ThreadPoolExecutor(len(cases)) as threads:
            return list(threads.map(self._model.run, *zip(*cases, strict=True)))

    def close(self) -> None:
        """Close the session."""
        if self._model:
            self._model.close()
        self._model = None
