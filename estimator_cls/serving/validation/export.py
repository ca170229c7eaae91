"""The export under test: what the checks share, each part read or run once."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from estimator_cls.compat.protos import meta_graph_pb2, types_pb2
from estimator_cls.errors import InputError
from estimator_cls.estimator.receiver import DEFAULT_SIGNATURE
from estimator_cls.metrics.decision import DecisionRule
from estimator_cls.predictors.exported import SavedModelPredictor
from estimator_cls.predictors.graph_model import (
    GraphModel,
    callable_signatures,
    read_saved_model,
    serving_graph,
)
from estimator_cls.predictors.status import ServingError, StatusCode
from estimator_cls.runs import manifest
from estimator_cls.runs.manifest import ModelInfo
from estimator_cls.serving import answers
from estimator_cls.serving.answers import Tensors
from estimator_cls.serving.tensor_protos import from_protos
from estimator_cls.serving.validation import graph_walk, sample_requests
from estimator_cls.serving.validation.options import ValidationOptions
from estimator_cls.serving.validation.verdicts import Failed, Skipped
from estimator_cls.serving.warmup import read_warmup

__all__ = ["Export", "Trial"]

_NO_SIGNATURE = meta_graph_pb2.SignatureDef()
_IMAGE_DECODERS = {f"Decode{kind}" for kind in ("Image", "Jpeg", "Png", "Gif", "Bmp", "WebP")}


@dataclass(frozen=True)
class Trial:
    """One request to a signature, and its answer or its error."""

    inputs: Tensors
    outputs: Tensors
    error: ServingError | None
    guessed: bool  # The export did not supply these inputs, so a rejection may be our fault.

    @property
    def inconclusive(self) -> bool:
        rejected = self.error is not None and self.error.code == StatusCode.INVALID_ARGUMENT
        return self.guessed and rejected


class Export:
    """A part that is broken raises `Skipped`: the check that owns it has already said why."""

    def __init__(self, path: Path, options: ValidationOptions) -> None:
        self.path = path
        self.options = options
        self.metrics: dict[str, float] = {}  # On the user's data, once they are measured.
        self._model: GraphModel | None = None

    def load(self) -> None:
        self._model = GraphModel(self.path)

    def close(self) -> None:
        if self._model:
            self._model.close()

    @property
    def model(self) -> GraphModel:
        if self._model is None:
            raise Skipped("the export did not load")
        return self._model

    @cached_property
    def meta_graph(self) -> meta_graph_pb2.MetaGraphDef:
        try:
            return serving_graph(read_saved_model(self.path))
        except ServingError:
            raise Skipped("there is no graph to serve") from None

    @cached_property
    def signatures(self) -> dict[str, meta_graph_pb2.SignatureDef]:
        return callable_signatures(self.meta_graph)

    @cached_property
    def executed(self) -> graph_walk.Reach:
        """All that a server runs, at load or for a request."""
        graph = self.meta_graph
        roots = graph_walk.request_time_nodes(graph) + graph_walk.load_time_nodes(graph)
        return graph_walk.with_functions(graph, roots)

    @cached_property
    def description(self) -> ModelInfo:
        """The manifest's notes on the model; empty without a readable manifest."""
        try:
            return manifest.read_manifest(self.path).info
        except InputError:
            return {}

    def class_names(self) -> list[str] | None:
        labelled = (self.path / manifest.LABELS_FILE).exists()
        return manifest.read_labels(self.path) if labelled else None

    def recorded_metrics(self) -> dict[str, float]:
        ours = (self.path / manifest.MANIFEST_FILE).exists()
        return manifest.read_manifest(self.path).metrics if ours else {}

    @property
    def multi_label(self) -> bool:
        """What the manifest says, or for another exporter's model, what the data is."""
        index = self.options.data
        return bool(self.description.get("multi_label", index is not None and index.multi_label))

    @property
    def predictor(self) -> SavedModelPredictor:
        """The loaded export as a classifier of image files, which it has to be."""
        model = self.model
        info = self.description | {"multi_label": self.multi_label, "input_name": self.image_input}
        return SavedModelPredictor(model, manifest.Manifest(model=dict(info)))

    def require_if_ours(self, missing: Path) -> None:
        """Our exporters always write these files, so a gate must not pass by their absence."""
        if (self.path / manifest.MANIFEST_FILE).exists():
            raise Failed(f"{missing} is missing, though the export has this project's manifest")

    def output_name(self, canonical: str) -> str:
        """What the default signature calls one of the classifier's outputs."""
        return str(self.description.get("output_names", {}).get(canonical, canonical))

    @property
    def image_input(self) -> str:
        """The default signature's input, if the export is a classifier of image files."""
        signature = self.signatures.get(DEFAULT_SIGNATURE)
        if (
            signature is None
            or [info.dtype for info in signature.inputs.values()] != [types_pb2.DT_STRING]
            or self.output_name("probabilities") not in signature.outputs
            or not self._decodes_images
        ):
            raise Skipped(f"{DEFAULT_SIGNATURE} does not turn image files into probabilities")
        return str(next(iter(signature.inputs)))

    def canonical(self, outputs: Tensors) -> dict[str, np.ndarray]:
        """The classifier's outputs under their standard names, whatever the config calls them."""
        if set(outputs) != set(self.signatures.get(DEFAULT_SIGNATURE, _NO_SIGNATURE).outputs):
            return dict(outputs)  # Another signature's own names may clash with the new ones.
        renamed = self.description.get("output_names", {})
        standard = {actual: canonical for canonical, actual in renamed.items()}
        return {standard.get(name, name): array for name, array in outputs.items()}

    def differences(self, where: str, expected: Tensors, actual: Tensors) -> list[str]:
        thresholds = DecisionRule.stored_in(self.description).thresholds
        found = answers.compare(expected, actual, self.options.tolerance, thresholds=thresholds)
        return [f"{where}: {difference}" for difference in found]

    @cached_property
    def trials(self) -> dict[str, Trial]:
        """A request to each signature: the trainer's, else the warm-up file's, else a guess."""
        model, supplied, trials = self.model, self._supplied_inputs(), {}
        for name, signature in self.signatures.items():
            inputs = supplied.get(name) or sample_requests.made_up_inputs(
                signature, self._decodes_images
            )
            if inputs is None:
                continue
            try:
                trials[name] = Trial(inputs, model.run(name, inputs), None, name not in supplied)
            except ServingError as error:
                trials[name] = Trial(inputs, {}, error, name not in supplied)
        return trials

    @property
    def answered(self) -> dict[str, Trial]:
        answered = {name: trial for name, trial in self.trials.items() if trial.error is None}
        if not answered:
            raise Skipped("no signature gave an answer")
        return answered

    @cached_property
    def _decodes_images(self) -> bool:
        return any(node.op in _IMAGE_DECODERS for node in self.executed.nodes)

    def _supplied_inputs(self) -> dict[str, Tensors]:
        supplied: dict[str, Tensors] = {}
        with contextlib.suppress(ServingError):
            for log in read_warmup(self.path):
                if log.HasField("predict_log"):
                    request = log.predict_log.request
                    name = request.model_spec.signature_name or DEFAULT_SIGNATURE
                    supplied.setdefault(name, from_protos(request.inputs))
        with contextlib.suppress(InputError):
            supplied |= {name: pair[0] for name, pair in answers.read_answers(self.path).items()}
        return supplied
