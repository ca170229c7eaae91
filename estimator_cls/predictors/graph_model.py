"""Load a SavedModel as TensorFlow Serving does: the graph and its signatures, nothing else.

`tf.saved_model.load` rebuilds the Python object graph, which hides faults that the server meets.
This follows the steps of the C++ loader: import the graph, restore, run the init op.
"""

import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import numpy as np
import tensorflow as tf
from google.protobuf import message, text_format

from estimator_cls.compat.protos import meta_graph_pb2, saved_model_pb2
from estimator_cls.compat.tf_internals import session_callable
from estimator_cls.errors import InputError
from estimator_cls.estimator.checkpoints.tensor_files import without_wildcards
from estimator_cls.predictors.served_model import ServedModel
from estimator_cls.predictors.status import ServingError, StatusCode, invalid, without_nodes
from estimator_cls.runs.manifest import ModelInfo, read_labels, read_manifest
from estimator_cls.runs.provenance import INIT_SIGNATURE

__all__ = ["GraphModel", "as_serving_error", "init_op_name", "read_saved_model", "serving_graph"]

_TF1_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op")
# TensorFlow numbers its errors as gRPC does.
_CODE_BY_NUMBER = {code.value[0]: code for code in StatusCode}


def read_saved_model(path: Path) -> saved_model_pb2.SavedModel:
    """Parse a version folder's graph file, without running any of it."""
    saved_model = saved_model_pb2.SavedModel()
    binary, text = path / "saved_model.pb", path / "saved_model.pbtxt"
    try:
        if binary.is_file():
            saved_model.ParseFromString(binary.read_bytes())
        elif text.is_file():
            text_format.Parse(text.read_text(encoding="utf-8"), saved_model)
        else:
            raise ServingError(StatusCode.NOT_FOUND, f"{path} holds no saved_model.pb")
    except (OSError, UnicodeDecodeError, message.DecodeError, text_format.ParseError) as error:
        raise ServingError(
            StatusCode.DATA_LOSS, f"cannot read the SavedModel in {path}: {error}"
        ) from error
    return saved_model


def serving_graph(saved_model: saved_model_pb2.SavedModel) -> meta_graph_pb2.MetaGraphDef:
    """Pick the graph whose only tag is `serve`, which is the one that the server asks for."""
    for meta_graph in saved_model.meta_graphs:
        if set(meta_graph.meta_info_def.tags) == {"serve"}:
            return meta_graph
    found = [sorted(graph.meta_info_def.tags) for graph in saved_model.meta_graphs]
    raise ServingError(
        StatusCode.NOT_FOUND,
        f"Could not find meta graph def matching supplied tags: {{ serve }}; found {found}",
    )


def init_op_name(meta_graph: meta_graph_pb2.MetaGraphDef) -> str:
    """Name the op that runs once after the restore to fill tables; empty if there is none."""
    if INIT_SIGNATURE in meta_graph.signature_def:
        return str(meta_graph.signature_def[INIT_SIGNATURE].outputs[INIT_SIGNATURE].name)
    for key in _TF1_INIT_COLLECTIONS:
        if key in meta_graph.collection_def:
            return str(meta_graph.collection_def[key].node_list.value[0])
    return ""


class GraphModel(ServedModel, AbstractContextManager["GraphModel"]):
    """One version of an export in a graph-mode session. A failed load is a `ServingError`."""

    def __init__(self, path: str | Path) -> None:
        self.path, info, class_names = Path(path), ModelInfo(), []
        with suppress(InputError):
            info = read_manifest(self.path).info
            class_names = read_labels(self.path)
        super().__init__(serving_graph(read_saved_model(self.path)), info, class_names)
        self._callables: dict[tuple[tuple[str, ...], ...], Callable[..., list[np.ndarray]]] = {}
        self._locks: dict[tuple[tuple[str, ...], ...], threading.Lock] = {}
        graph = tf.Graph()
        with as_serving_error(), graph.as_default():
            tf.graph_util.import_graph_def(self.meta_graph.graph_def, name="")
        # The session has its own copy, and folded weights can make the graph very large.
        self.meta_graph.ClearField("graph_def")
        self.meta_graph.ClearField("object_graph_def")
        self._session = tf.compat.v1.Session(graph=graph)
        try:
            with as_serving_error():
                self._initialize()
        except BaseException:
            self.close()
            raise

    def _run(
        self, signature: str, inputs: Mapping[str, np.ndarray], outputs: Sequence[str]
    ) -> dict[str, np.ndarray]:
        definition = self.signatures[signature]
        feed = tuple(_tensor_name(name, definition.inputs[name]) for name in inputs)
        fetch = tuple(_tensor_name(name, definition.outputs[name]) for name in outputs)
        with as_serving_error():
            values = self._callable(feed, fetch)(*inputs.values())
        return {name: _fetched(value) for name, value in zip(outputs, values, strict=True)}

    def reload(self, path: str | Path) -> None:
        """Load the variables of a version with the same graph. Do not call it during a `run`."""
        self.path = Path(path)
        with as_serving_error():
            self._initialize()

    def close(self) -> None:
        """Close the session and free its memory."""
        self._callables.clear()
        self._session.close()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _initialize(self) -> None:
        assets = {
            asset.tensor_info.name: str(self.path / "assets" / asset.filename)
            for asset in self.meta_graph.asset_file_def
        }
        saver = self.meta_graph.saver_def
        # The real server skips the restore when the files are missing, and then fails every
        # request. Failing here lets the previous version go on serving.
        if saver.restore_op_name:
            with without_wildcards(self.path / "variables") as folder:
                prefix = {saver.filename_tensor_name: str(folder / "variables")}
                self._session.run(saver.restore_op_name, assets | prefix)
        if init_op := init_op_name(self.meta_graph):
            self._session.run(init_op, assets)

    def _callable(
        self, feed: tuple[str, ...], fetch: tuple[str, ...]
    ) -> Callable[..., list[np.ndarray]]:
        # A lock for each, because making one takes a second or two for a large network.
        with self._locks.setdefault((feed, fetch), threading.Lock()):
            if (feed, fetch) not in self._callables:
                self._callables[feed, fetch] = session_callable(self._session, feed, fetch)
            return self._callables[feed, fetch]


def _tensor_name(alias: str, tensor: meta_graph_pb2.TensorInfo) -> str:
    if not tensor.name:
        raise invalid(f"{alias} is ragged or sparse, so it has no tensor to feed or fetch")
    return str(tensor.name)


def _fetched(value: np.ndarray | bytes) -> np.ndarray:
    # NumPy's own bytes type would drop trailing zero bytes.
    return np.asarray(value, dtype=object if isinstance(value, bytes) else None)


@contextmanager
def as_serving_error() -> Iterator[None]:
    """Turn what TensorFlow raises into a `ServingError` with the same status."""
    try:
        yield
    except tf.errors.OpError as error:
        code = _CODE_BY_NUMBER.get(error.error_code, StatusCode.UNKNOWN)
        raise ServingError(code, _cause(error.message)) from error
    except (ValueError, TypeError, KeyError) as error:
        raise invalid(str(error)) from error


def _cause(text: str) -> str:
    """Keep the words of a failed assertion, or else the runtime's message without its nodes."""
    if asserted := re.search(r"assertion failed: \[(.*?)\]\s*(\[\[|$)", text):
        return asserted[1]
    return without_nodes(text)
