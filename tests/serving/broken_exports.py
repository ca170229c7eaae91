"""Ways to break an export, and the check that must notice each."""

import json
import shutil

import keras
import numpy as np
import tensorflow as tf

from estimator_cls.runs.manifest import LABELS_FILE, MANIFEST_FILE, write_labels
from estimator_cls.serving.answers import ANSWERS_FILE
from estimator_cls.serving.warmup import WARMUP_FILE, write_warmup
from tests.serving.exports import (
    CLASSES,
    edit_graph,
    save_classifier,
    save_function,
)

WORDS = tf.TensorSpec([None], tf.string, "word")
DATA_FILE = "variables/variables.data-00000-of-00001"


def rebuilt(save, *args, **kwargs):
    def build(path):
        shutil.rmtree(path)
        save(path, *args, **kwargs)

    return build


def function(body, *specs, **kwargs):
    return rebuilt(save_function, body, *specs, **kwargs)


def written(name, change):
    return lambda path: (path / name).write_bytes(change((path / name).read_bytes()))


def claiming(**rule):
    def change(text):
        manifest = json.loads(text)
        return json.dumps(manifest | {"model": manifest["model"] | rule}).encode()

    return written(MANIFEST_FILE, change)


def graph(edit):
    return lambda path: edit_graph(path, edit)


def nodes(op, edit):
    def edit_all(meta_graph):
        for entry in meta_graph.graph_def.library.function:
            for node in entry.node_def:
                if node.op == op:
                    edit(node)

    return graph(edit_all)


def keras_saved_plainly(path):
    """Python can load this, but its graph captures variables that the restore op leaves out."""
    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
    tf.saved_model.save(model, str(path))


def unfilled_table(path):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [1]), -1)
    save_function(path, lambda word: {"id": table[word]}, WORDS, table=table)
    edit_graph(path, lambda meta_graph: meta_graph.signature_def.pop("__saved_model_init_op"))
    edit_graph(path, lambda meta_graph: meta_graph.collection_def.clear())


def other_weights(path):
    other = save_classifier(path.parent.with_name("other"), weights=np.eye(3) * 5)
    shutil.copytree(other / "variables", path / "variables", dirs_exist_ok=True)


def failing_request(path):
    save_function(path, lambda x: {"y": tf.debugging.check_numerics(x / 0, "always")})
    write_warmup(path, {"serving_default": {"x": np.ones([1, 2], np.float32)}})


def rename(message, **fields):
    for key, value in fields.items():
        setattr(message, key, value)


compiled = tf.function(lambda x: x * 2, jit_compile=True, autograph=False)
UNLOADABLE = {"load"}
# The check, what its message must say, how to break a copy of a good export, and other checks
# that may fail with it.
BROKEN = [
    ("layout", "holds no saved_model.pb", lambda p: (p / "saved_model.pb").unlink(), set()),
    (
        "layout",
        "lies directly in",
        lambda p: shutil.copytree(p, p.parent, dirs_exist_ok=True),
        set(),
    ),
    ("layout", "named with a number", lambda p: p.rename(p.with_name("v1")), set()),
    ("serve_tag", "[['gpu', 'serve']]", graph(lambda g: g.meta_info_def.tags.append("gpu")), set()),
    ("serve_tag", "cannot read", written("saved_model.pb", lambda data: data[:999]), set()),
    (
        "manifest",
        "Upgrade",
        written(MANIFEST_FILE, lambda _: b'{"format_version": 3}'),
        {"findings"},
    ),
    ("default_signature", "found: other", function(lambda x: {"y": x + 1}, name="other"), set()),
    ("variable_files", "index is missing", lambda p: shutil.rmtree(p / "variables"), UNLOADABLE),
    ("variable_files", "for _CHECKPOINTABLE", lambda p: (p / DATA_FILE).unlink(), UNLOADABLE),
    ("variable_files", "truncated", written(DATA_FILE, lambda data: data[:20]), UNLOADABLE),
    ("variable_files", "for weights", written(DATA_FILE, lambda d: b"\1" + d[1:]), UNLOADABLE),
    (
        "variable_files",
        "index is truncated",
        written("variables/variables.index", lambda data: data[:20]),
        UNLOADABLE,
    ),
    ("variables_restored", "never sets", rebuilt(keras_saved_plainly), {"requests"}),
    ("tables", "does not fill", rebuilt(unfilled_table), {"requests"}),
    ("xla", "XLA is off", function(lambda x: {"y": compiled(x)}), set()),
    (
        "python_callbacks",
        "PyFunc",
        function(lambda x: {"y": tf.numpy_function(np.sin, [x], tf.float32)}),
        {"requests"},
    ),
    (
        "ops",
        "no op FancySoftmax",
        nodes("Softmax", lambda n: rename(n, op="FancySoftmax")),
        UNLOADABLE,
    ),
    (
        "ops",
        "GraphDef version 2400",
        graph(lambda g: rename(g.graph_def.versions, min_consumer=2400)),
        UNLOADABLE,
    ),
    (
        "attributes",
        "Softmax has no attribute novel",
        nodes("Softmax", lambda n: rename(n.attr["novel"], b=True)),
        set(),
    ),
    (
        "attributes",
        "does not accept T=DT_INT32",
        nodes("Softmax", lambda n: rename(n.attr["T"], type=tf.int32.as_datatype_enum)),
        {"load", "warmup", "requests"},
    ),
    (
        "attributes",
        "needs the attribute T",
        nodes("Softmax", lambda n: n.attr.pop("T")),
        {"load", "warmup", "requests"},
    ),
    ("dense_tensors", "output y", function(lambda x: {"y": tf.sparse.from_dense(x)}), set()),
    ("rest_types", "DT_HALF", function(lambda x: {"y": tf.cast(x, tf.float16)}), set()),
    (
        "load",
        "no_such_op",
        graph(lambda g: rename(g.saver_def, restore_op_name="no_such_op")),
        {"variables_restored"},
    ),
    ("warmup", "not an uncompressed", written(WARMUP_FILE, lambda data: data[:-3]), set()),
    ("warmup", '"old" not found', lambda p: write_warmup(p, {"old": {}}), set()),
    ("requests", "always", rebuilt(failing_request), {"warmup"}),
    ("finite", "y holds NaN", function(lambda x: {"y": tf.math.log(-x)}), set()),
    ("text_outputs", "not UTF-8", function(lambda w: {"y": w + b"\xff"}, WORDS), set()),
    ("batch_dimension", "shape []", function(lambda x: {"y": tf.reduce_sum(x)}), set()),
    (
        "batch_dimension",
        "labels has the shape [3] for a batch of 1",
        function(lambda x: {"y": x + 1, "labels": tf.constant(CLASSES)}),
        set(),
    ),
    (
        "batch_dimension",
        "fixed to batches of 1",
        function(lambda x: {"y": x + 1}, tf.TensorSpec([1, 2], name="x")),
        set(),
    ),
    ("batch_sizes", "alone", function(lambda x: {"y": x - tf.reduce_mean(x, 0)}), set()),
    ("labels", "has 2 classes", lambda p: write_labels(p, CLASSES[:2]), set()),
    ("labels", "'red' in the graph", lambda p: write_labels(p, CLASSES[::-1]), set()),
    ("labels", "class 1 is", lambda p: write_labels(p, [CLASSES[0], "x", CLASSES[2]]), set()),
    ("labels", "repeats 'a'", lambda p: write_labels(p, "aab"), set()),
    ("labels", "is missing", lambda p: (p / LABELS_FILE).unlink(), set()),
    ("signatures_agree", "pixels against", rebuilt(save_classifier, fault="pixels"), set()),
    ("signatures_agree", "classify against", rebuilt(save_classifier, fault="classify"), set()),
    ("signatures_agree", "logits do not", rebuilt(save_classifier, fault="inspect"), set()),
    ("decision", "lacks unknown", claiming(unknown_rate=0.05), set()),
    ("decision", "class_ids", claiming(positive_ids=[1], positive_threshold=1e-6), set()),
    ("recorded_answers", "probabilities", other_weights, set()),
    ("recorded_answers", "Cannot read", written(ANSWERS_FILE, lambda data: data[:99]), set()),
]
