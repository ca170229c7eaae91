"""Every check, in the order that they run, with what to do when it fails."""

from collections.abc import Callable
from typing import Any, NamedTuple

from estimator_cls.gate import (
    answer_checks,
    baseline_checks,
    classifier_checks,
    edge_file,
    file_checks,
    graph_checks,
    quality_checks,
    server_checks,
)

__all__ = ["CHECKS", "EDGE_CHECKS", "Check"]


class Check(NamedTuple):
    """One check: the function that runs it, and the advice to give when it fails."""

    run: Callable[[Any], str]  # Of an `Export`, or in `EDGE_CHECKS` an `EdgeFile`.
    remedy: str
    option: str | None = None  # It runs only when this field of the options is set.

    @property
    def name(self) -> str:
        """The name that reports and `--skip` use, which is the function's."""
        return self.run.__name__


_COPY_AGAIN = "Copy the whole version folder again, or export again."
_MATCH_SERVER = (
    "Export with the server's TensorFlow version, or run a newer server and name it in "
    "--serving_version."
)
_LIVE = (
    "Check the address and --model_name, and that the server has finished loading this export "
    "as its highest version; then read its log."
)

# These are the same for a SavedModel and for a converted file.
_QUALITY_CHECKS = (
    Check(
        quality_checks.data,
        "Give --data with the export's classes, and remove or convert any file named above.",
        "data",
    ),
    Check(quality_checks.findings, "Mend what is named, or accept it with --waive CODE."),
    Check(
        quality_checks.min_images,
        "Give --data with more images that no model here has seen, or lower --min_images.",
        "judges_figures",
    ),
    Check(quality_checks.min_metric, "Train a better model, or relax --min_metric.", "min_metrics"),
    Check(
        baseline_checks.baseline_classes,
        "Train on the baseline's classes. If its clients are ready for the change, pass "
        "--allow_new_classes where it only adds some, or else --skip baseline_classes.",
        "baseline",
    ),
    Check(
        baseline_checks.baseline_target,
        "Give the export the baseline's target: `estimator-cls export` takes it without training. "
        "To give the target up, pass --skip baseline_target.",
        "baseline",
    ),
    Check(
        baseline_checks.baseline_metrics,
        "Keep the baseline in production, or allow the loss with --max_regression.",
        "baseline",
    ),
)

CHECKS = (
    Check(
        file_checks.layout,
        "Keep each SavedModel in BASE/<number>/, with nothing else numbered in BASE, and give the "
        "server BASE as an absolute path. --push_to BASE does this.",
    ),
    Check(
        file_checks.serve_tag,
        "Export with tf.saved_model.save, which writes one graph tagged `serve`. If the file is "
        "damaged, copy it again.",
    ),
    Check(file_checks.manifest, f"If the format is newer, upgrade estimator-cls. {_COPY_AGAIN}"),
    Check(graph_checks.default_signature, "Export one signature as serving_default."),
    Check(file_checks.variable_files, _COPY_AGAIN),
    Check(
        graph_checks.variables_restored,
        "Export a Keras 3 model with keras.export.ExportArchive, or track each tf.Variable "
        "directly on the object that is saved.",
    ),
    Check(
        graph_checks.tables,
        "Keep each lookup table as an attribute of the object that is saved, or pass its "
        "initializer as main_op.",
    ),
    Check(
        graph_checks.xla,
        "Remove jit_compile=True; Keras adds it unasked to grouped and channels-first "
        "convolutions. Or start the server with --xla_cpu_compilation_enabled and pass --skip xla.",
    ),
    Check(
        graph_checks.python_callbacks,
        "Replace tf.py_function and tf.numpy_function with TensorFlow ops.",
    ),
    Check(graph_checks.ops, f"{_MATCH_SERVER} Replace a custom op with built-in ones."),
    Check(graph_checks.attributes, _MATCH_SERVER),
    Check(
        graph_checks.dense_tensors,
        "Use dense tensors: pad with to_tensor(), or return the values and row lengths.",
    ),
    Check(graph_checks.rest_types, "Cast to float32, int32 or int64 in the serving function."),
    Check(file_checks.load, "Fix the checks that failed above; if none did, export again."),
    Check(
        file_checks.warmup,
        "Write assets.extra/tf_serving_warmup_requests again for this export's signatures, or "
        "delete it.",
    ),
    Check(
        answer_checks.requests,
        "Fix the checks that failed above; if none did, the message names the op to change.",
    ),
    Check(
        answer_checks.finite,
        "Export an earlier checkpoint, or train again with a lower learning rate.",
    ),
    Check(answer_checks.text_outputs, "Give each binary output a name that ends in _bytes."),
    Check(
        answer_checks.batch_dimension,
        "Leave every input's first dimension open, and give every output one row per input: tile "
        "constants, and do not reduce over the batch. Row-format REST and batching need it.",
    ),
    Check(
        answer_checks.batch_sizes,
        "Call the network with training=False, and use no statistic of the batch.",
    ),
    Check(classifier_checks.labels, "Restore the export's own labels.txt, or export again."),
    Check(classifier_checks.decision, "Restore the export's own manifest, or export again."),
    Check(
        classifier_checks.signatures_agree,
        "Make every signature call the same preprocessing and the same network.",
    ),
    Check(
        answer_checks.recorded_answers,
        f"The graph or its weights are not those that the trainer checked. {_COPY_AGAIN}",
    ),
    *_QUALITY_CHECKS,
    Check(server_checks.rest_server, _LIVE, "server"),
    Check(server_checks.grpc_server, _LIVE, "grpc_server"),
)

_WRITE_AGAIN = "Copy the file again, or write it again with `estimator-cls export`."
EDGE_CHECKS = (
    Check(edge_file.manifest, f"If the format is newer, upgrade estimator-cls. {_WRITE_AGAIN}"),
    Check(
        edge_file.load, f"If the runtime is older than the converter, upgrade it. {_WRITE_AGAIN}"
    ),
    Check(edge_file.requests, _WRITE_AGAIN),
    Check(edge_file.finite, "Export an earlier checkpoint, or without float16 quantisation."),
    Check(edge_file.labels, _WRITE_AGAIN),
    Check(edge_file.recorded_answers, _WRITE_AGAIN),
    *_QUALITY_CHECKS,
)
