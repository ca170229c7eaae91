import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from estimator_cls import export
from estimator_cls.errors import InputError
from estimator_cls.runs.edge_files import read_description
from estimator_cls.runs.model_paths import find_checkpoint

SGD = {"optimizer.name": "sgd", "schedule.name": "fixed", "learning_rate": 0.1}


def test_steps_are_float_until_the_delay_ends(bench):
    plain, simulated = bench(**SGD), bench(quant=True, quant_delay=2, **SGD)
    kernels = [
        [v["classifier/low_conv/kernel"] for v in run.train(3)] for run in (plain, simulated)
    ]
    np.testing.assert_allclose(kernels[0][2], kernels[1][2], atol=1e-6)
    assert 1e-6 < np.abs(kernels[0][3] - kernels[1][3]).max() < 1e-2


def on_grid(x, low, high):
    step = (high - low) / 255
    zero = np.round(-low / step)
    return (np.clip(np.round(x / step) + zero, 0, 255) - zero) * step


def test_evaluation_is_int8_arithmetic_and_the_saved_model_is_not(bench):
    run = bench(quant=True, **SGD)
    _, first, *_, last = run.train(3)
    x = run.images.numpy() / 100
    np.testing.assert_allclose(first["quantization/ranges"][0], [0, x.max()], rtol=1e-5)

    ranges = last["quantization/ranges"]
    x = on_grid(x, *ranges[0])
    for row, name in enumerate(("low", "high"), 1):
        conv, norm = (
            {
                key.rpartition("/")[2]: v
                for key, v in last.items()
                if f"classifier/{name}_{n}" in key
            }
            for n in ("conv", "bn")
        )
        scale = norm["gamma"] / np.sqrt(norm["moving_variance"] + 1e-3)
        step = np.abs(conv["kernel"] * scale).max((0, 1, 2)) / 127
        kernel = np.round(conv["kernel"] * scale / step) * step
        bias = (conv["bias"] - norm["moving_mean"]) * scale + norm["beta"]
        x = tf.nn.conv2d(x.astype("f"), kernel, 2, "SAME").numpy() + bias
        x = on_grid(np.maximum(x, 0), *ranges[row])
    logits = on_grid(x.mean((1, 2)), *ranges[-1]) @ last["classifier/head/kernel"]

    def loss(logits):
        return float(np.mean(tf.nn.softmax_cross_entropy_with_logits(run.targets, logits)))

    simulated, in_float = loss(logits + last["classifier/head/bias"]), loss(run.predict()["logits"])
    assert abs(run.metrics["loss"] - simulated) < abs(in_float - simulated)
    assert run.metrics["loss"] == pytest.approx(simulated, abs=5e-4)


def test_an_unsupported_network_is_refused_before_any_step(bench, tmp_path):
    (file := tmp_path / "own.py").write_text(
        "import keras\n"
        "def make(input_shape):\n"
        "    layer = keras.layers.Conv2D(4, 3, activation='swish', name='smooth')\n"
        "    return keras.Sequential([keras.Input(input_shape), layer])\n"
    )
    run = bench({"plugins.architecture": f"{file}:make"}, quant=True)
    with pytest.raises(
        InputError, match=r"cannot simulate.*smooth \(Conv2D with \w+\).*export --quantize"
    ):
        run.train(1)
    assert run.estimator.latest_checkpoint() is None


def check_int8_file(file, result):
    """Every convolution is int8 with a learnt range. Returns how many there are."""
    checkpoint = tf.train.load_checkpoint(find_checkpoint(result.model_dir)[1])
    scales = np.ptp(checkpoint.get_tensor("quantization/00000/ranges"), axis=1) / 255
    interpreter = Interpreter(str(file))
    tensors = {tensor["index"]: tensor for tensor in interpreter.get_tensor_details()}
    convolutions = [op for op in interpreter._get_ops_details() if "CONV_2D" in op["op_name"]]
    for op in convolutions:
        image, kernel, output = (tensors[at] for at in (*op["inputs"][:2], *op["outputs"]))
        assert image["dtype"] == kernel["dtype"] == output["dtype"] == np.int8
        assert np.isclose(output["quantization"][0], scales).any()
    return len(convolutions)


@pytest.mark.slow
def test_a_run_leads_to_an_int8_file_with_its_learnt_ranges(train, tmp_path):
    result = train(quant=True, quant_delay=2, max_steps=6, batch_size=12)
    again = tmp_path / "again.tflite"
    flags = [f"--model_dir={result.model_dir}", "--quantize=int8", f"--output={again}"]
    assert export.main(flags) == 0
    for file in (result.edge_files["tflite"], again):
        assert check_int8_file(file, result) == 6
        assert read_description(file).metrics["accuracy"] == pytest.approx(
            result.summary["best"]["metrics"]["accuracy"]
        )


@pytest.mark.slow
def test_a_delay_past_the_end_is_a_warning(train):
    result = train(quant=True, quant_delay=5, max_steps=1, settings={"export.quantize": "float16"})
    log = (result.model_dir / "output.log").read_text()
    assert "The best step, 1, is within train.quant_delay" in log
    assert "no step learns from it" in log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "side", "convolutions"),
    [
        ("mobilenet_v1_025", 32, 27),
        pytest.param("mobilenet_v2", 32, 52, marks=pytest.mark.full_size),
        pytest.param("vgg_16", 32, 13, marks=pytest.mark.full_size),
        pytest.param("inception_v3", 75, 94, marks=pytest.mark.full_size),
    ],
)
def test_each_supported_family_becomes_int8(train, network, side, convolutions):
    settings = {
        "model.network": network,
        "model.pretrained": False,
        "model.image_size": side,
        "model.batch_norm_momentum": 0.0,
        "export.max_accuracy_drop": 100,
    }
    result = train(settings=settings, quant=True, max_steps=2, batch_size=12, learning_rate=1e-5)
    assert check_int8_file(result.edge_files["tflite"], result) == convolutions
