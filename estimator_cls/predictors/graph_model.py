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
from estimator_cls.estimator.receiver import DEFAULT_SIGNATURE
from estimator_cls.predictors.status import ServingError, StatusCode, invalid
from estimator_cls.runs.manifest import read_manifest

__all__ = ["GraphModel", "callable_signatures", "init_op_name", "read_saved_model", "serving_graph"]

_INIT_SIGNATURE = "__saved_model_init_op"
_TRAIN_SIGNATURE = "__saved_model_train_op"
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


def callable_signatures(
    meta_graph: meta_graph_pb2.MetaGraphDef,
) -> dict[str, meta_graph_pb2.SignatureDef]:
    """Return the signatures that clients call, without the loader's own entries."""
    return {
        name: meta_graph.signature_def[name]
        for name in sorted(meta_graph.signature_def)
        if name not in (_INIT_SIGNATURE, _TRAIN_SIGNATURE)
    }


def init_op_name(meta_graph: meta_graph_pb2.MetaGraphDef) -> str:
    """Name the op that runs once after the restore to fill tables; empty if there is none."""
    if _INIT_SIGNATURE in meta_graph.signature_def:
        return str(meta_graph.signature_def[_INIT_SIGNATURE].outputs[_INIT_SIGNATURE].name)
    for key in _TF1_INIT_COLLECTIONS:
        if key in meta_graph.collection_def:
            return str(meta_graph.collection_def[key].node_list.value[0])
    return ""


class GraphModel(AbstractContextManager["GraphModel"]):
    """One version of an export in a graph-mode session. `run` is safe to call from many threads.

    Every failure, of the load or of a request, is a `ServingError`.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.meta_graph = serving_graph(read_saved_model(self.path))
        self.signatures = callable_signatures(self.meta_graph)
        # Whether `train` made it, so that each row is an image that is answered by itself.
        self.is_classifier = False
        with suppress(InputError):
            self.is_classifier = "preprocessing" in read_manifest(self.path).info
        self._callables: dict[tuple[tuple[str, ...], ...], Callable[..., list[np.ndarray]]] = {}
        self._locks: dict[tuple[tuple[str, ...], ...], threading.Lock] = {}
        graph = tf.Graph()
        with _as_serving_error(), graph.as_default():
            tf.graph_util.import_graph_def(self.meta_graph.graph_def, name="")
        # The session has its own copy, and folded weights can make the graph very large.
        self.meta_graph.ClearField("graph_def")
        self.meta_graph.ClearField("object_graph_def")
        self._session = tf.compat.v1.Session(graph=graph)
        try:
            with _as_serving_error():
                self._initialize()
        except BaseException:
            self.close()
            raise

    def signature(self, name: str) -> meta_graph_pb2.SignatureDef:
        """Look a signature up; an empty name means the default one."""
        name = name or DEFAULT_SIGNATURE
        if name not in self.signatures:
            raise invalid(
                f'Serving signature name: "{name}" not found in signature def. '
                f"The export has: {', '.join(self.signatures)}"
            )
        return self.signatures[name]

    def run(
        self, signature: str, inputs: Mapping[str, np.ndarray], outputs: Sequence[str] = ()
    ) -> dict[str, np.ndarray]:
        """Run a signature, for all its outputs or the named ones. Strings come back as bytes."""
        definition = self.signature(signature)
        defaults = {name: tf.make_ndarray(value) for name, value in definition.defaults.items()}
        feeds = {**defaults, **inputs}
        if set(feeds) != set(definition.inputs):
            raise invalid(
                f"signature {signature or DEFAULT_SIGNATURE} takes the inputs "
                f"{sorted(definition.inputs)}, but was given {sorted(inputs)}"
            )
        if unknown := sorted(set(outputs) - set(definition.outputs)):
            raise invalid(f"output tensor alias not found in signature: {', '.join(unknown)}")
        input_names = sorted(feeds)
        output_names = sorted(outputs or definition.outputs)
        feed = tuple(_tensor_name(name, definition.inputs[name]) for name in input_names)
        fetch = tuple(_tensor_name(name, definition.outputs[name]) for name in output_names)
        arrays = [_feedable(feeds[name]) for name in input_names]
        try:
            with _as_serving_error():
                values = self._callable(feed, fetch)(*arrays)
        except ServingError as error:
            # Only now, since TensorFlow Serving lets any shape through that the graph takes.
            for name, array in zip(input_names, arrays, strict=True):
                wanted = tf.TensorShape(definition.inputs[name].tensor_shape)
                if not wanted.is_compatible_with(array.shape):
                    shape = [-1 if size is None else size for size in wanted]
                    raise invalid(
                        f"{name} has the shape {list(array.shape)}, and the signature takes "
                        f"{shape}, where -1 is any size. ({error})"
                    ) from error
            raise
        return {name: _fetched(value) for name, value in zip(output_names, values, strict=True)}

    def reload(self, path: str | Path) -> None:
        """Load the variables of a version with the same graph. Do not call it during a `run`."""
        self.path = Path(path)
        with _as_serving_error():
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


def _feedable(value: np.ndarray) -> np.ndarray:
    array = np.asarray(value, order="C")
    return array.astype(object) if array.dtype.kind in "SU" else array


def _fetched(value: np.ndarray | bytes) -> np.ndarray:
    # NumPy's own bytes type would drop trailing zero bytes.
    return np.asarray(value, dtype=object if isinstance(value, bytes) else None)


@contextmanager
def _as_serving_error() -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        code = _CODE_BY_NUMBER.get(error.error_code, StatusCode.UNKNOWN)
        raise ServingError(code, _cause(error.message)) from error
    except (ValueError, TypeError, KeyError) as error:
        raise invalid(str(error)) from error


def _cause(text: str) -> str:
    """Keep the words of a failed assertion, or else the runtime's message without its stack."""
    if asserted := re.search(r"assertion failed: \[(.*?)\]\s*(\[\[|$)", text):
        return asserted[1]
    return text.rpartition("\nNode: ")[2].partition("\nOriginal stack trace")[0].strip()
