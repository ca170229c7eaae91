"""Plug-ins and data for runs that cost next to nothing."""

import os
import signal

import numpy as np
from PIL import Image

from estimator_cls import SessionRunHook

PLAIN_IMAGES = [
    f"--set=data.augment.{key}=0"
    for key in ("zoom_out_probability", "shift_probability", "flip_horizontal")
]


def network(input_shape, options):
    import keras

    layers = [keras.Input(input_shape), keras.layers.Rescaling(1 / 64, -2)]
    layers.append(keras.layers.Conv2D(4, 3, 2, name="conv", use_bias=False))
    if options.get("batch_norm"):
        layers.append(keras.layers.BatchNormalization(momentum=0.9, name="bn"))
    layers += [keras.layers.Activation("tanh"), keras.layers.Conv2D(6, 1, name="top")]
    return keras.Sequential(layers)


class Mishap(SessionRunHook):
    """`MISHAP="SIGKILL 7"` in a process's environment strikes it after step 7."""

    def after_run(self, run_context, run_values):
        what, _, step = os.environ.get("MISHAP", "").partition(" ")
        if step == str(run_context.step):
            if what == "stop":
                run_context.request_stop()
            else:
                os.kill(os.getpid(), signal.Signals[what])


def flags(data, folder, *more):
    return [
        *("--data", data, "--model_dir", folder, "--gpu", "none", "--image_size", "8"),
        *("--trainable", "all", "--batch_size", "4", "--patience", "0"),
        f"--set=plugins.architecture={__name__}:network",
        f"--set=plugins.hooks={__name__}:Mishap",
        *more,
    ]


def write_images(root, train=9, val=9, noise=30):
    """Three colours under noise, in turn."""
    random = np.random.default_rng(0)
    for split, count in {"train": train, "val": val}.items():
        for number in range(count):
            (folder := root / split / f"colour{number % 3}").mkdir(parents=True, exist_ok=True)
            colour = 110 + 40 * (np.arange(3) == number % 3) + random.normal(0, noise / 2, 3)
            pixels = (colour + random.normal(0, noise, (12, 12, 3))).clip(0, 255).astype("uint8")
            Image.fromarray(pixels).save(folder / f"{number}.png")
    return root


def weights(folder, step=None):
    """A checkpoint's values, by object and position."""
    from estimator_cls.estimator.checkpoints.directory import Checkpoints
    from estimator_cls.estimator.checkpoints.tensor_files import read_tensors

    checkpoints = Checkpoints(folder)
    tensors = read_tensors(checkpoints.prefix(step) if step else checkpoints.latest())
    return {"/".join(key.split("/")[:2]): value for key, value in tensors.items()}


def largest_difference(left, right):
    """Among the model's weights and their moving averages."""
    keys = [key for key in left if key.startswith(("classifier/", "averages/", "network/"))]
    assert keys and left.keys() == right.keys()
    return float(np.max([np.abs(np.float64(left[k]) - np.float64(right[k])).max() for k in keys]))
