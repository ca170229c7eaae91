"""Checks on the export's folder and files."""

import re
from pathlib import Path

import tensorflow as tf

from estimator_cls.estimator.checkpoints import tensor_files
from estimator_cls.estimator.versions import latest_version
from estimator_cls.gate.export import Export
from estimator_cls.gate.outcomes import Failed, Skipped, listed
from estimator_cls.predictors import graph_model
from estimator_cls.runs.manifest import MANIFEST_FILE, read_manifest
from estimator_cls.serving.warmup import WARMUP_FILE, replay_warmup

__all__ = ["layout", "load", "manifest", "serve_tag", "variable_files", "warmup"]


def layout(export: Export) -> str:
    """Check that the export lies in a numbered folder, where a server will find it."""
    path = export.path
    if not _has_graph(path):
        raise Failed(f"{path} holds no saved_model.pb")
    if push_to := export.options.push_to:  # Pushing gives it a number and a base path.
        return f"once it is published, {_how_to_serve(push_to.absolute())}"
    if not (re.fullmatch("[0-9]+", path.name) and int(path.name) < 2**63):
        raise Failed(
            f"saved_model.pb lies directly in {path}, and the server finds versions only in "
            "subfolders named with a number"
        )
    newest = latest_version(path.parent)
    if newest and not _has_graph(newest):
        raise Failed(f"the server would pick {newest}, which is not a SavedModel")
    return f"version {int(path.name)}; {_how_to_serve(path.parent)}"


def serve_tag(export: Export) -> str:
    """Check that the SavedModel can be read and has a graph tagged `serve`."""
    if not _has_graph(export.path):
        raise Skipped("there is no saved_model.pb")
    graph = graph_model.serving_graph(graph_model.read_saved_model(export.path))
    return f"written by TensorFlow {graph.meta_info_def.tensorflow_version or 'of unknown version'}"


def manifest(export: Export) -> str:
    """Check that the manifest, if there is one, can be read."""
    if not (export.path / MANIFEST_FILE).exists():
        raise Skipped("the export has none, so estimator-cls did not write it")
    found = read_manifest(export.path)
    return f"format {found.format_version}, step {found.step}"


def variable_files(export: Export) -> str:
    """Check that every saved variable can be read back with its checksum."""
    if not export.meta_graph.saver_def.restore_op_name:
        return "the graph restores nothing"
    with tensor_files.without_wildcards(export.path / "variables") as folder:
        return _read_back(folder / "variables")


def load(export: Export) -> str:
    """Check that the export loads in graph mode, as on the server."""
    signatures = export.signatures
    export.load()
    return f"in graph mode, with {', '.join(signatures) or 'no signatures'}"


def warmup(export: Export) -> str:
    """Check that every request in the warm-up file succeeds."""
    if not (export.path / WARMUP_FILE).exists():
        export.require_if_ours(WARMUP_FILE)
        raise Skipped("the export has no warm-up file, so its first requests will be slow")
    return f"{replay_warmup(export.model, export.path)} records replayed"


def _has_graph(folder: Path) -> bool:
    return (folder / "saved_model.pb").is_file() or (folder / "saved_model.pbtxt").is_file()


def _how_to_serve(base: Path) -> str:
    if set(str(base)) & set(tensor_files.WILDCARDS):
        return (
            f"mount {base} under a name without {tensor_files.WILDCARDS}, which TensorFlow expands"
        )
    return f"serve it with --model_base_path={base}"


def _read_back(prefix: Path) -> str:
    if not prefix.with_suffix(".index").is_file():
        raise Failed(
            "variables/variables.index is missing: the server would load the graph without its "
            "weights, then fail each request"
        )
    try:
        reader = tf.train.load_checkpoint(str(prefix))
        types = reader.get_variable_to_dtype_map()
    except (tf.errors.OpError, RuntimeError, ValueError, IndexError) as error:
        raise Failed(f"variables/variables.index is truncated or corrupt: {error}") from error
    unreadable = []
    for key in sorted(key for key, dtype in types.items() if dtype != tf.variant):
        try:
            reader.get_tensor(key)  # Verifies the checksum as well.
        except (tf.errors.OpError, RuntimeError, ValueError, IndexError):
            unreadable.append(key.removesuffix("/.ATTRIBUTES/VARIABLE_VALUE"))
    if unreadable:
        raise Failed(
            f"the data in variables/ is missing, truncated or corrupt for {listed(unreadable)}"
        )
    return f"{len(types)} tensors read back with their checksums"
