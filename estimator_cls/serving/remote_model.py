"""A predictor that gets its answers from a model server."""

from collections.abc import Sequence

import numpy as np

from estimator_cls.errors import InputError
from estimator_cls.estimator.receiver import DEFAULT_SIGNATURE
from estimator_cls.predictors.interface import Answers, Predictor
from estimator_cls.predictors.status import ServingError, StatusCode
from estimator_cls.runs.manifest import ModelInfo
from estimator_cls.serving.capture import BLANK_PROBE
from estimator_cls.serving.client import Client

__all__ = ["ServerPredictor"]

# The probabilities, the class ids and the class names.
_USUAL_OUTPUTS = 3


class ServerPredictor(Predictor):
    """Runs a classifier on a server.

    It keeps to the version that is served at the start, so that one model gives every answer.
    """

    is_remote = True

    def __init__(self, server: str, model_name: str) -> None:
        with Client(server, model_name) as newest:
            metadata = newest.metadata()
        signature = metadata.signature(DEFAULT_SIGNATURE)
        fixed: tuple[str, ...] = (
            ("unknown", "novelty") if signature.outputs.get("unknown") == "DT_BOOL" else ()
        )
        # Unless that is what a config calls the probabilities.
        if "peak" in signature.outputs and len(signature.outputs) - len(fixed) > _USUAL_OUTPUTS:
            fixed += ("peak",)
        others = {name: kind for name, kind in signature.outputs.items() if name not in fixed}
        # By type, because a config may have renamed them.
        kinds = {"DT_FLOAT": "probabilities", "DT_BOOL": "predicted", "DT_INT64": "class_ids"}
        self._outputs = {kinds[kind]: name for name, kind in others.items() if kind in kinds}
        self._outputs |= {name: name for name in fixed}
        ours = "probabilities" in self._outputs and "classify" in metadata.signatures
        if list(signature.inputs.values()) != ["DT_STRING"] or not ours:
            raise InputError(
                f"The model {model_name} on {server} is not a classifier that train wrote. "
                "Check --model_name."
            )
        (self._input_name,) = signature.inputs
        self._client = Client(server, model_name, version=metadata.version, timeout=120)
        names = [name for name, _ in self._client.classify([BLANK_PROBE])[0]]
        info = ModelInfo(multi_label="predicted" in self._outputs, has_peak="peak" in fixed)
        info["preprocessing"] = self._client.conversion()._asdict()
        super().__init__(f"{server}, version {metadata.version}", names, info, None)

    @property
    def has_novelty(self) -> bool:
        """Whether the served model answers `unknown` and `novelty`."""
        return "novelty" in self._outputs

    def _answer(self, files: Sequence[bytes]) -> Answers:
        try:
            given = self._client.run(DEFAULT_SIGNATURE, {self._input_name: np.array(files, object)})
        except ServingError as error:
            if error.code != StatusCode.NOT_FOUND:
                raise
            message = f"{self.source} is no longer served ({error}). Run the command again."
            raise ServingError(error.code, message) from error
        return {ours: given[theirs] for ours, theirs in self._outputs.items()}

    def close(self) -> None:
        """Close the connection."""
        self._client.close()
