"""Tiny hand-built exports.

`python -m tests.serving.exports DIR` writes those that the protocol tests need, with a
models.config for a real TensorFlow Serving that has DIR mounted on /models.
"""

import io
import shutil
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image
from tensorflow.core.protobuf import saved_model_pb2

from estimator_cls.runs.manifest import Manifest, write_labels, write_manifest
from estimator_cls.serving.answers import write_answers
from estimator_cls.serving.warmup import write_warmup

CLASSES = ["red", "grün", 'blue <&"]]>']
SIZE = 8
FLOATS = tf.TensorSpec([None, 2], tf.float32, "x")


def picture(colour, kind="PNG", size=(12, 10)):
    buffer = io.BytesIO()
    Image.new("RGB", size, colour).save(buffer, kind)
    return buffer.getvalue()


RED, GREEN, BLUE = picture((250, 10, 10)), picture((10, 250, 10)), picture((10, 10, 250))


def write_colour_folders(root):
    """Two images of each class, in class folders."""
    for channel, name in enumerate(CLASSES):
        (root / name).mkdir(parents=True)
        for level in (240, 250):
            colour = tuple(level if index == channel else 0 for index in range(3))
            (root / name / f"{level}.png").write_bytes(picture(colour))
    return root


def strings(*items):
    return np.array(items, dtype=object)


def example(image):
    feature = tf.train.Feature(bytes_list=tf.train.BytesList(value=[image]))
    return tf.train.Example(features=tf.train.Features(feature={"image_bytes": feature}))


def save_classifier(path, *, weights=None, classes=CLASSES, fault=None, names=None, accuracy=0.9):
    """A classifier with the product's four signatures, that names an image's main colour."""
    names = names or {}
    module = tf.Module()
    module.weights = tf.Variable(np.eye(3) * 6 if weights is None else weights, dtype=tf.float32)

    def decode(files):
        def one(file):
            image = tf.io.decode_image(file, channels=3, expand_animations=False)
            return tf.image.resize(image, [SIZE, SIZE])

        return tf.map_fn(one, files, fn_output_signature=tf.float32)

    def logits(pixels):
        return tf.reduce_mean(pixels / 255, [1, 2]) @ module.weights

    def answers(pixels):
        ids = tf.argmax(logits(pixels), 1)
        outputs = {
            "probabilities": tf.nn.softmax(logits(pixels)),
            "class_ids": ids,
            "class_names": tf.gather(classes, ids),
        }
        return {names.get(key, key): value for key, value in outputs.items()}

    def classify(inputs):
        parsed = tf.io.parse_example(inputs, {"image_bytes": tf.io.FixedLenFeature([], tf.string)})
        scores = tf.nn.softmax(logits(decode(parsed["image_bytes"])) / (1 + (fault == "classify")))
        return {"classes": tf.tile([classes], [tf.size(inputs), 1]), "scores": scores}

    def inspect(files):
        return {"logits": logits(decode(files)) * (-1 if fault == "inspect" else 2)}

    input_name = names.get("image_bytes", "image_bytes")
    files, pixels = strings(RED, BLUE), np.linspace(0, 255, 6 * SIZE**2, dtype=np.float32)
    calls = {
        "serving_default": (lambda files: answers(decode(files)), input_name, files),
        "pixels": (
            lambda image: answers(image[..., ::-1] if fault == "pixels" else image),
            "image",
            pixels.reshape(2, SIZE, SIZE, 3),
        ),
        "classify": (classify, "inputs", strings(*(example(f).SerializeToString() for f in files))),
        "inspect": (inspect, "image_bytes", files),
    }
    signatures, recorded = {}, {}
    for name, (function, key, value) in calls.items():
        spec = tf.TensorSpec([None, *value.shape[1:]], tf.as_dtype(value.dtype), key)
        signatures[name] = tf.function(function, autograph=False).get_concrete_function(spec)
        outputs = signatures[name](tf.constant(value))
        recorded[name] = ({key: value}, {k: v.numpy() for k, v in outputs.items()})
    tf.saved_model.save(module, str(path), signatures)
    write_answers(path, recorded)
    write_warmup(path, {name: inputs for name, (inputs, _) in recorded.items()})
    write_labels(path, classes)
    outputs = {key: names.get(key, key) for key in ("probabilities", "class_ids", "class_names")}
    model = {"multi_label": False, "input_name": input_name, "output_names": outputs}
    write_manifest(path, Manifest(step=7, metrics={"accuracy": accuracy}, model=model))
    return Path(path)


def save_function(path, function, *specs, name="serving_default", **tracked):
    """A SavedModel of one signature and no side files, as another tool would write it."""
    module = tf.Module()
    for key, value in tracked.items():
        setattr(module, key, value)
    signature = tf.function(function, autograph=False).get_concrete_function(*specs or [FLOATS])
    tf.saved_model.save(module, str(path), {name: signature})
    return Path(path)


def save_scaler(path, factor):
    """y = factor * x, so that an answer tells which version gave it."""
    weight = tf.Variable(float(factor))
    return save_function(path, lambda x: {"y": x * weight}, weight=weight)


def save_echo(path):
    """Signatures that return what they were sent, to show how the server reads and writes."""

    def concrete(function, **dtypes):
        specs = [tf.TensorSpec(None, dtype, name) for name, dtype in dtypes.items()]
        return tf.function(function, autograph=False).get_concrete_function(*specs)

    def regress(inputs):
        features = {key: tf.io.FixedLenFeature([], tf.float32, 0.0) for key in ("x", "bias")}
        features["n"] = tf.io.FixedLenFeature([], tf.int64, 1)
        parsed = tf.io.parse_example(inputs, features)
        return parsed["x"] * tf.cast(parsed["n"], tf.float32) + parsed["bias"]

    numbers = ("float16", "float32", "float64", "int8", "int32", "int64", "uint8", "uint16")
    types = (*numbers, "uint64", "bool", "string")
    signatures = {name: concrete(lambda x: {"y": tf.identity(x)}, x=name) for name in types}
    signatures |= {
        "binary": concrete(lambda x: {"y_bytes": tf.identity(x)}, x="string"),
        "pair": concrete(lambda a, b: {"sum": a + b, "a": a + 0}, a="float32", b="float32"),
        "total": concrete(lambda x: {"y": tf.reduce_sum(x)}, x="float32"),
        "uneven": concrete(lambda x: {"y": x + 0, "z": tf.zeros([5])}, x="float32"),
        "to_half": concrete(lambda x: {"y": tf.cast(x, tf.float16)}, x="float32"),
        "regress": concrete(lambda x: {"outputs": regress(x)}, inputs="string"),
        "scores": concrete(lambda x: {"scores": regress(x)[:, None]}, inputs="string"),
        "flat_scores": concrete(lambda x: {"scores": regress(x)}, inputs="string"),
    }
    tf.saved_model.save(tf.Module(), str(path), signatures)


def save_protocol_models(root, served_from=None):
    """Three models and their config file: m, echo, and `two words` with two labelled versions."""
    root = Path(root)
    save_classifier(root / "m" / "1")
    save_echo(root / "echo" / "1")
    for version in (1, 2):
        save_scaler(root / "scaler" / str(version), version)
    several = 'model_version_policy { all {} } version_labels { key: "old one" value: 1 }'
    models = (("m", "m", ""), ("echo", "echo", ""), ("two words", "scaler", several))
    entries = "".join(
        f'config {{ name: "{name}" base_path: "{served_from or root}/{folder}" '
        f'model_platform: "tensorflow" {extra} }}\n'
        for name, folder, extra in models
    )
    (root / "models.config").write_text(f"model_config_list {{\n{entries}}}\n")
    return root


def publish(source, target):
    """Copy a version into place as an exporter does: under another name, then a rename."""
    staged = shutil.copytree(source, Path(target).with_name("staged"))
    return staged.rename(target)


def edit_graph(path, edit):
    file = Path(path) / "saved_model.pb"
    saved_model = saved_model_pb2.SavedModel.FromString(file.read_bytes())
    edit(saved_model.meta_graphs[0])
    file.write_bytes(saved_model.SerializeToString())


if __name__ == "__main__":
    save_protocol_models(sys.argv[1], served_from="/models")
