"""Each private name and patch on its own, so that a test names what an upgrade breaks."""

import inspect
import re
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from estimator_cls.compat import keras_internals, protos, tf_internals, tflite
from estimator_cls.config import SessionConfig
from estimator_cls.estimator.devices.startup import distribution_strategy

ROOT = Path(__file__).parents[2]


def small_model():
    images = keras.Input((8, 8, 3))
    maps = keras.layers.BatchNormalization()(keras.layers.Conv2D(4, 3)(images))
    return keras.Model(images, keras.layers.Dense(2)(keras.layers.GlobalAveragePooling2D()(maps)))


def test_no_private_name_stands_outside_compat():
    private = re.compile(
        r"tensorflow\.(lite\.)?(python|core)|keras(_hub)?\.src|tf\.__internal__|vars\(\w+\)\["
        r"|(?<!self)(?<!cls)(?<!os)(?<=[\w)\]])\._(?!_|replace\b|asdict\b|runtime\b|state_key"
        r"|fields\b|open\b|kept_steps|recipe\b|(owns_)?verifier\b)[a-z]"
    )
    folders = ("estimator_cls", "config", "hooks", "exporters")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*.py")]
    users = {file.parent.name for file in files if private.search(file.read_text())}
    assert users == {"compat"}


def test_the_protos_are_those_of_tensorflows_public_names():
    assert protos.example_pb2.Example is tf.train.Example
    assert protos.meta_graph_pb2.MetaGraphDef is tf.compat.v1.MetaGraphDef
    assert protos.node_def_pb2.NodeDef is tf.compat.v1.NodeDef
    assert isinstance(tf.make_tensor_proto(1.0), protos.tensor_pb2.TensorProto)


def test_a_models_layers_calls_and_variables():
    with keras_internals.numbering_layers_afresh():
        model = small_model()
    assert [layer.name for layer in model.layers[1:3]] == ["conv2d", "batch_normalization"]
    outer = keras.Sequential([model])
    assert set(model.layers) < set(keras_internals.sublayers(outer))
    assert [call.operation for call in keras_internals.layer_calls(model)] == model.layers
    norm = model.layers[2]
    assert keras_internals.layer_calls(norm) is None
    assert keras_internals.last_call(norm).input_tensors[0] is model.layers[1].output
    names = [variable.name for variable in keras_internals.own_variables(norm)]
    assert names == ["gamma", "beta", "moving_mean", "moving_variance"]
    assert keras_internals.own_variables(model) == []


def test_a_call_is_replaced_or_intercepted_inside_a_model():
    model, x = keras.Sequential([keras.Input([1]), layer := keras.layers.ReLU()]), tf.ones([1, 1])
    keras_internals.replace_call(layer, lambda inputs: 2 * inputs)
    with keras_internals.intercepted(layer, lambda call, inputs: call(inputs) + 1):
        assert model(x) == 3
    assert model(x) == 2


def test_rates_are_scaled_for_each_variable():
    kernel, bias = keras.Variable(np.ones((1, 1), "f")), keras.Variable(np.ones(1, "f"))
    keras_internals.scale_rates(sgd := keras.optimizers.SGD(0.1), [(kernel, 0.5), (bias, 2)], 1.0)
    sgd.apply([tf.ones([1]), tf.ones([1, 1])], [bias, kernel])
    assert (kernel.numpy().item(), bias.numpy().item()) == pytest.approx((0.9, 0.8))


@pytest.mark.parametrize("devices", [1, 2])
def test_the_fused_adam_takes_kerass_steps_in_few_ops(devices):
    strategy = distribution_strategy(SessionConfig(logical_cpus=devices))
    strategy = strategy or tf.distribute.get_strategy()

    def trained(kind):
        with strategy.scope():
            weights = [keras.Variable(np.full((2, 2), at, "f")) for at in range(1, 9)]
            rate = keras.optimizers.schedules.CosineDecay(0.1, 5)
            (adam := kind(rate, 0.8, 0.9, 1e-3)).build(weights)
        keras_internals.scale_rates(adam, list(zip(weights, [1, 0.5] * 4, strict=True)), 0.1)

        def step():
            strategy.run(lambda: adam.apply([tf.sin(each) for each in weights], weights))

        traced = tf.function(step, autograph=False).get_concrete_function()
        for _ in range(3):
            traced()
        copies = [strategy.experimental_local_results(each.value) for each in weights]
        return np.array(copies), adam, len(traced.graph.get_operations())

    expected, theirs, their_ops = trained(keras.optimizers.Adam)
    weights, ours, our_ops = trained(keras_internals.FusedAdam)
    np.testing.assert_allclose(weights, expected, rtol=1e-5)
    for mine, kerass in zip(ours.variables, theirs.variables, strict=True):  # As a run saves them.
        np.testing.assert_allclose(mine.numpy(), kerass.numpy(), rtol=1e-4, atol=1e-6)
    assert our_ops < their_ops / 2


@pytest.mark.parametrize(("skipped", "moved"), [(False, 2), (True, 1)])
def test_an_optimizer_sums_over_replicas_unless_told_not_to(skipped, moved):
    with (strategy := distribution_strategy(SessionConfig(logical_cpus=2))).scope():
        w, sgd = keras.Variable(0.0), keras.optimizers.SGD(1.0)
        sgd.build([w])
    if skipped:
        keras_internals.skip_gradient_sum(sgd)
    tf.function(lambda: strategy.run(lambda: sgd.apply([tf.ones(())], [w])), autograph=False)()
    assert w.numpy() == -moved


def test_a_hidden_variable_causes_no_second_trace():
    made = []

    def function():
        with tf.init_scope(), tf_internals.unnoticed_by_tf_function():
            made.append(tf.Variable(1.0))

    tf.function(function, autograph=False).get_concrete_function()
    assert len(made) == 1


def test_a_saved_models_keys_and_its_frozen_graph(tmp_path):
    root = tf.Module()
    root.weights = [tf.Variable(3.0)]
    tf.saved_model.save(root, str(tmp_path))
    keys = {key for key, _ in tf.train.list_variables(str(tmp_path / "variables/variables"))}
    listed = tf_internals.listed_variable_keys("weights", root.weights)
    assert keys == {tf_internals.OBJECT_GRAPH_KEY, *listed}
    traced = tf.function(lambda: root.weights[0] + 1, autograph=False).get_concrete_function()
    assert {"Const"} <= (ops := {node.op for node in tf_internals.frozen_graph_def(traced).node})
    assert "ReadVariableOp" not in ops


@pytest.mark.parametrize("compiled", [False, True])
def test_a_demand_for_xla_is_seen(compiled):
    inner = tf.function(lambda x: x + 1, jit_compile=compiled, autograph=False)
    graph = tf.function(lambda: inner(tf.ones(())), autograph=False).get_concrete_function().graph
    assert any(tf_internals.must_compile(n.attr) for n in graph.as_graph_def().node) == compiled


def test_a_sessions_callable_checks_no_shape_in_python():
    with tf.Graph().as_default() as graph:
        tf.identity(tf.compat.v1.placeholder(tf.float32, [2], "x"), "y")
    with tf.compat.v1.Session(graph=graph) as session:
        run = tf_internals.session_callable(session, ["x:0"], ["y:0"])
        assert run(np.ones(3, "f"))[0].tolist() == [1, 1, 1]
        del run


def test_an_event_reaches_tensorboards_file(tmp_path):
    writer = tf.summary.create_file_writer(str(tmp_path))
    tf_internals.write_event(writer, tf.compat.v1.Event(step=7))
    writer.close()
    assert 7 in [
        event.step for event in LegacyEventFileLoader(str(next(tmp_path.iterdir()))).Load()
    ]


def test_the_head_of_an_int8_file_stays_float():
    kernel = np.ones((3, 3, 3, 4), "f")

    def network(images):
        return tf.nn.softmax(tf.reduce_mean(tf.nn.conv2d(images, kernel, 1, "SAME"), [1, 2]))

    traced = tf.function(network, autograph=False).get_concrete_function(
        tf.TensorSpec([1, 8, 8, 3])
    )
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced], tf.Module())
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: [[np.ones((1, 8, 8, 3), "f")]]
    tensors = Interpreter(
        model_content=tflite.convert_with_float_head(converter)
    ).get_tensor_details()
    assert np.int8 in [tensor["dtype"] for tensor in tensors if len(tensor["shape"]) == 4]
    assert np.int8 not in [tensor["dtype"] for tensor in tensors if len(tensor["shape"]) == 2]


def test_the_collective_runtime_has_the_names_that_are_used():
    """`tests/estimator/distributed` runs them between real workers."""
    from estimator_cls.compat import collectives

    extended, runtime = collectives.CollectiveAllReduceExtended, collectives.context()
    assert extended._enable_check_health is True
    assert len(inspect.signature(extended._initialize_local_devices).parameters) == 3
    assert "experimental_enable_get_next_as_optional" in inspect.getsource(extended)
    for name in (
        "configure_coordination_service",
        "check_collective_ops_peer_health",
        "abort_collective_ops",
    ):
        assert callable(getattr(runtime, name))
