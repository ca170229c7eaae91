"""A SavedModel under test, with the parts that the checks share, each read or run once."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from estimator_cls.compat.protos import meta_graph_pb2, types_pb2
from estimator_cls.data.index import Example
from estimator_cls.errors import InputError
from estimator_cls.estimator.receiver import DEFAULT_SIGNATURE
from estimator_cls.gate import graph_walk
from estimator_cls.gate.options import ValidationOptions
from estimator_cls.gate.outcomes import Failed, Skipped
from estimator_cls.gate.sample_requests import made_up_inputs
from estimator_cls.metrics.scores import Scores
from estimator_cls.predictors import graph_model
from estimator_cls.predictors.exported import SavedModelPredictor
from estimator_cls.predictors.graph_model import GraphModel
from estimator_cls.predictors.served_model import callable_signatures
from estimator_cls.predictors.status import ServingError, StatusCode
from estimator_cls.runs import manifest
from estimator_cls.runs.findings import Finding
from estimator_cls.runs.manifest import Figures, Manifest, ModelInfo
from estimator_cls.serving import answers
from estimator_cls.serving.answers import Tensors
from estimator_cls.serving.tensor_protos import from_protos
from estimator_cls.serving.warmup import read_warmup

__all__ = ["Export", "SampleCall"]

_NO_SIGNATURE = meta_graph_pb2.SignatureDef()
_IMAGE_DECODERS = {f"Decode{kind}" for kind in ("Image", "Jpeg", "Png", "Gif", "Bmp", "WebP")}


@dataclass(frozen=True)
class SampleCall:
    """One sample request to a signature, with its outputs or its error."""

    inputs: Tensors
    outputs: Tensors
    error: ServingError | None = None
    # The inputs were our guess and were rejected, which may be our fault and not the export's.
    inconclusive: bool = False


class Export:
    """A SavedModel's version folder under test.

    Asking for a part that is broken raises `Skipped`, as that part's own check has said why.
    """

    def __init__(self, path: Path, options: ValidationOptions) -> None:
        self.path = path
        self.options = options
        self.findings: Sequence[Finding] = ()
        self.figures: Figures | None = None  # On the user's data, once they are measured.
        self.scored: tuple[Sequence[Example], Scores] | None = None
        self._model: GraphModel | None = None

    def load(self) -> None:
        """Load the export in graph mode."""
        self._model = GraphModel(self.path)

    def close(self) -> None:
        """Close the session, if the export was loaded."""
        if self._model:
            self._model.close()

    @property
    def model(self) -> GraphModel:
        """The loaded model."""
        if self._model is None:
            raise Skipped("the export did not load")
        return self._model

    @cached_property
    def meta_graph(self) -> meta_graph_pb2.MetaGraphDef:
        """The graph that a server would load, parsed but not run."""
        try:
            return graph_model.serving_graph(graph_model.read_saved_model(self.path))
        except ServingError:
            raise Skipped("there is no graph to serve") from None

    @cached_property
    def signatures(self) -> dict[str, meta_graph_pb2.SignatureDef]:
        """The signatures that clients can call, by name."""
        return callable_signatures(self.meta_graph)

    @cached_property
    def executed(self) -> graph_walk.Subgraph:
        """The nodes and functions that a server runs, at load or for a request."""
        graph = self.meta_graph
        roots = graph_walk.request_time_nodes(graph) + graph_walk.load_time_nodes(graph)
        return graph_walk.with_functions(graph, roots)

    @cached_property
    def info(self) -> ModelInfo:
        """What the manifest says about the model; empty without a readable manifest."""
        try:
            return manifest.read_manifest(self.path).info
        except InputError:
            return {}

    def class_names(self) -> list[str] | None:
        """Read the class names, or return None if there is no label file."""
        labelled = (self.path / manifest.LABELS_FILE).exists()
        return manifest.read_labels(self.path) if labelled else None

    def recorded(self) -> Manifest:
        """Read the manifest. An export that has none gets an empty one."""
        ours = (self.path / manifest.MANIFEST_FILE).exists()
        return manifest.read_manifest(self.path) if ours else Manifest()

    @property
    def multi_label(self) -> bool:
        """Whether an image may have several classes, by the manifest or else by the data."""
        index = self.options.data
        return bool(self.info.get("multi_label", index is not None and index.multi_label))

    @property
    def predictor(self) -> SavedModelPredictor:
        """The loaded export, as a classifier of image files."""
        model = self.model
        info = self.info | {"multi_label": self.multi_label, "input_name": self.image_input}
        return SavedModelPredictor(model, Manifest(model=dict(info)))

    def require_if_ours(self, missing: Path) -> None:
        """Fail over a missing file if this project wrote the export.

        Our exporters always write these files, so a check must not pass by their absence.
        """
        if (self.path / manifest.MANIFEST_FILE).exists():
            raise Failed(f"{missing} is missing, though the export has this project's manifest")

    @property
    def image_input(self) -> str:
        """The name of the default signature's input, if the export classifies image files."""
        signature = self.signatures.get(DEFAULT_SIGNATURE)
        probabilities = self.info.get("output_names", {}).get("probabilities", "probabilities")
        if (
            signature is None
            or [info.dtype for info in signature.inputs.values()] != [types_pb2.DT_STRING]
            or probabilities not in signature.outputs
            or not self._decodes_images
        ):
            raise Skipped(f"{DEFAULT_SIGNATURE} does not turn image files into probabilities")
        return str(next(iter(signature.inputs)))

    def canonical(self, outputs: Tensors) -> Tensors:
        """Give the classifier's outputs their standard names, whatever the config calls them."""
        if set(outputs) != set(self.signatures.get(DEFAULT_SIGNATURE, _NO_SIGNATURE).outputs):
            return outputs  # Another signature's own names may clash with the new ones.
        renamed = self.info.get("output_names", {})
        standard = {actual: canonical for canonical, actual in renamed.items()}
        return {standard.get(name, name): array for name, array in outputs.items()}

    def differences(self, where: str, expected: Tensors, actual: Tensors) -> list[str]:
        """Describe how two sets of outputs differ, starting each line with `where`."""
        edges = answers.decision_edges(self.info)
        found = answers.compare(expected, actual, self.options.tolerance, **edges)
        return [f"{where}: {difference}" for difference in found]

    @cached_property
    def sample_calls(self) -> dict[str, SampleCall]:
        """One call to each signature, on inputs that are recorded, from warm-up or guessed."""
        model, supplied, calls = self.model, self._supplied_inputs(), {}
        for name, signature in self.signatures.items():
            inputs = supplied.get(name) or made_up_inputs(signature, self._decodes_images)
            if inputs is None:
                continue
            try:
                calls[name] = SampleCall(inputs, model.run(name, inputs))
            except ServingError as error:
                inconclusive = name not in supplied and error.code == StatusCode.INVALID_ARGUMENT
                calls[name] = SampleCall(inputs, {}, error, inconclusive)
        return calls

    @property
    def answered(self) -> dict[str, SampleCall]:
        """The sample calls that succeeded, by signature."""
        answered = {name: call for name, call in self.sample_calls.items() if call.error is None}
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
