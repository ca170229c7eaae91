"""Checks a written SavedModel against the trainer, before it gets its version number."""

from collections import ChainMap
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from estimator_cls.errors import RunError
from estimator_cls.estimator.signatures import Signatures
from estimator_cls.predictors.graph_model import GraphModel
from estimator_cls.predictors.status import ServingError
from estimator_cls.runs.manifest import read_manifest
from estimator_cls.runs.provenance import with_card
from estimator_cls.serving.answers import Tensors, compare, decision_edges, write_answers
from estimator_cls.serving.warmup import write_warmup

__all__ = ["Verifier"]

# Each holds its own copy of the weights.
_MOST_SESSIONS = 2


class Verifier:
    """Runs an export in graph-mode sessions, as the server would.

    Compiling each signature is most of the work, and a session compiles one at a time, so two
    share the signatures. They are kept for later versions with the same graph, whose
    variables are still restored from their own files.
    """

    def __init__(self, tolerance: float) -> None:
        self._tolerance = tolerance
        self._models: dict[int, GraphModel] = {}
        self._graph = b""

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
        edges = decision_edges(read_manifest(folder).info)
        for (name, _), wanted, given in zip(cases, expected, answers, strict=True):
            if differences := compare(wanted, given, self._tolerance, **edges):
                raise RunError(
                    f"{refusal}: its signature {name} does not give the trainer's answers "
                    f"({'; '.join(differences)}). Check the model for randomness or "
                    "non-finite values in PREDICT mode."
                )
        write_warmup(folder, samples)
        recorded = {name: (samples[name], expected[at]) for at, name in enumerate(samples)}
        write_answers(folder, recorded)

    def loaded(self, folder: Path, session: int = 0) -> GraphModel:
        """Load a version, into the same session as the last one if their graphs are the same.

        Session 0 has the first signature compiled. `close` closes it.
        """
        self._forget_other_graphs(folder)
        if session in self._models:
            self._models[session].reload(folder)
        else:
            self._models[session] = GraphModel(folder)
        return self._models[session]

    def _serve(self, folder: Path, cases: Sequence[tuple[str, Tensors]]) -> list[Tensors]:
        names = list(dict.fromkeys(name for name, _ in cases))
        sessions = min(len(names), _MOST_SESSIONS)
        self._forget_other_graphs(folder)

        def answered(session: int) -> dict[int, Tensors]:
            model, assigned = self.loaded(folder, session), names[session::sessions]
            return {
                position: model.run(name, inputs)
                for position, (name, inputs) in enumerate(cases)
                if name in assigned
            }

        with ThreadPoolExecutor(sessions) as threads:
            answers = ChainMap(*threads.map(answered, range(sessions)))
        return [answers[at] for at in range(len(cases))]

    def _forget_other_graphs(self, folder: Path) -> None:
        graph = with_card(folder, "")
        if graph != self._graph:
            self.close()
            self._graph = graph

    def close(self) -> None:
        """Close the sessions."""
        while self._models:
            self._models.popitem()[1].close()
