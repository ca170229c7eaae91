"""The GPU path, on a stand-in device inside the real TensorFlow, where the checkout has one.

It has TensorFlow's placer, kernel registry and copies, and rounds as TF32 does. It says nothing of
speed, cuDNN or NCCL.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from scipy.special import log_softmax

from estimator_cls import api, validate
from estimator_cls.runs.model_paths import find_export

ROOT = Path(__file__).parents[3]
STAND_IN = ROOT.parent / "shared/standin_gpu/run"
pytestmark = pytest.mark.skipif(
    not (STAND_IN.exists() and shutil.which("g++") and os.uname().machine == "x86_64"),
    reason="needs ../shared/standin_gpu, and g++ on x86-64",
)


def on_gpu(*arguments):
    hidden = ("CUDA_VISIBLE_DEVICES", "TF_CPP_MIN_LOG_LEVEL")
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    command = [STAND_IN, sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def run(tiny_dinov2, image_folder, built_once):
    """The head, and then tuning in float16."""
    settings = (f"model.weights={tiny_dinov2}", "train.precision=float16", "train.head_steps=6")

    def train(folder):
        on_gpu(
            *("-m", "estimator_cls.train", "--gpu=0", "--require_gpu", f"--data={image_folder}"),
            *(f"--model_dir={folder}/run", "--image_size=28", "--epochs=20", "--patience=0"),
            *(f"--set={setting}" for setting in (*settings, "session.deterministic=true")),
        )

    return built_once("gpu_run", train) / "run"


@pytest.mark.slow
def test_tuning_in_float16_learns(run):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    tuned = [row for row in rows if (row["stage"], row["split"]) == ("tune", "train")]
    assert tuned[-1]["loss"] < tuned[0]["loss"] / 2
    assert tuned[-1]["loss_scale"] > 1 and not tuned[-1]["skipped_steps"]


@pytest.mark.parametrize("exporter", ["best", "final"])
@pytest.mark.slow
def test_a_cpu_gives_the_recorded_answers(run, exporter):
    """Far within the gate's tolerance: TF32 moves so small a network less than a real one."""
    assert validate.main([f"--model={run}/export/{exporter}", "--tolerance=3e-5"]) == 0


@pytest.mark.slow
def test_the_recorded_loss_is_a_cpus(run, image_folder):
    recorded = json.loads((run / "summary.json").read_text())["best"]["metrics"]
    rows = api.predict(run, image_folder, split="val", logits=True)
    names = (run / "labels.txt").read_text().split()
    losses = [-log_softmax(r.arrays["logits"])[names.index(Path(r.id).parent.name)] for r in rows]
    assert recorded["loss"] == pytest.approx(sum(losses) / len(rows), rel=5e-5, abs=2e-7)


@pytest.mark.slow
def test_an_export_decodes_on_the_cpu(run, image_folder):
    program = """
import sys, numpy as np
from estimator_cls import start_tensorflow
start_tensorflow()
from estimator_cls.predictors.graph_model import GraphModel
files = np.array([open(sys.argv[2], "rb").read()] * int(sys.argv[3]), object)
GraphModel(sys.argv[1]).run("", {"image_bytes": files})
"""
    photo = image_folder / "test/red/1.jpg"

    def copies(images):
        printed = on_gpu("-c", program, find_export(run), photo, images)
        return sum(map(int, re.search(r"(\d+) copies in, (\d+) copies out", printed).groups()))

    assert copies(9) == copies(1)


def test_placement_is_logged_and_a_users_estimator_exports_without_tf32(tmp_path):
    program = """
import sys, estimator_cls as ec
from estimator_cls.config import SessionConfig
ec.start_tensorflow(SessionConfig(log_device_placement=True))
import keras, tensorflow as tf
from estimator_cls.exporters import FinalExporter
tf.config.experimental.enable_tensor_float_32_execution(True)
x = tf.random.stateless_normal((4, 64), [0, 0])

def model_fn(features, mode):
    w = ec.get_or_create("w", lambda: keras.Variable(tf.random.normal((64, 8)), name="w"))
    y, sgd = features["x"] @ w, ec.get_or_create("sgd", keras.optimizers.SGD)
    return ec.EstimatorSpec(mode, y, tf.reduce_mean(y), optimizer=sgd, trainable_variables=[w])

batches = lambda: tf.data.Dataset.from_tensors({"x": x})
receiver = lambda: ec.ServingInputReceiver({"x": tf.TensorSpec([None, 64])}, sample_inputs={"x": x})
evaluation = ec.EvalSpec(batches, exporters=FinalExporter("final", receiver))
ec.train_and_evaluate(ec.Estimator(model_fn, sys.argv[1]), ec.TrainSpec(batches, 1), evaluation)
assert tf.config.experimental.tensor_float_32_execution_enabled()
"""
    assert re.search(r"MatMul.*device:GPU:0", on_gpu("-c", program, tmp_path))
    assert validate.main([f"--model={tmp_path}/export/final", "--tolerance=1e-5"]) == 0
