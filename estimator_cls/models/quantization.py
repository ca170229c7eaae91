"""Simulates TFLite's int8 arithmetic in a convolutional network, and tracks its ranges.

Kernels are symmetric per output channel, with BatchNorm folded in. Activations are asymmetric per
tensor, and are rounded where TFLite's fused ops round them. The head stays float32.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator

import keras
import numpy as np
import tensorflow as tf

from estimator_cls.backbones.catalogue import cannot_simulate
from estimator_cls.compat.keras_internals import intercepted, layer_calls
from estimator_cls.errors import InputError
from estimator_cls.models.classifier import Classifier

__all__ = ["Int8Simulation"]

_Call = Callable[..., tf.Tensor]
_layers = keras.layers
_CONVOLUTIONS = (_layers.Conv2D, _layers.DepthwiseConv2D)
_MERGES = (_layers.Add, _layers.Concatenate)
# Their output has their input's range.
_RANGE_KEEPING = (
    _layers.InputLayer,
    _layers.ZeroPadding2D,
    _layers.MaxPooling2D,
    _layers.AveragePooling2D,
    _layers.GlobalAveragePooling2D,
    _layers.Dropout,
    _layers.Flatten,
)
_CLAMPS = (keras.activations.relu, keras.activations.relu6)
# Of a range's moving average, once the first steps' plain mean has settled.
_RANGE_RATE = 0.02
_TINY = 1e-6


def _is_clamp(layer: keras.Layer) -> bool:
    if isinstance(layer, _layers.ReLU):
        return layer.max_value in (None, 6) and not layer.negative_slope and not layer.threshold
    return isinstance(layer, _layers.Activation) and layer.activation in _CLAMPS


def _rounded_kernel(kernel: tf.Tensor, depthwise: bool) -> tf.Tensor:
    by_output = tf.reshape(kernel, [*kernel.shape[:2], 1, -1]) if depthwise else kernel
    limit = tf.stop_gradient(tf.maximum(tf.reduce_max(tf.abs(by_output), axis=[0, 1, 2]), _TINY))
    rounded = tf.quantization.fake_quant_with_min_max_vars_per_channel(
        by_output, -limit, limit, narrow_range=True
    )
    return tf.reshape(rounded, kernel.shape) if depthwise else rounded


def _convolve(layer: keras.Layer, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    if isinstance(layer, _layers.Conv2D):
        return layer.convolution_op(inputs, kernel)
    return keras.ops.depthwise_conv(
        inputs, kernel, layer.strides, layer.padding, dilation_rate=layer.dilation_rate
    )


class Int8Simulation:
    """Rounds a network as TFLite will, or refuses it. `variables` has each activation's range."""

    def __init__(self, classifier: Classifier) -> None:
        self._name, self._first_block = classifier.network.name, classifier.blocks[0]
        self._head = classifier.head
        # Each with its BatchNorm.
        self._convolutions: list[tuple[keras.Layer, keras.Layer | None]] = []
        self._rounding: list[keras.Layer] = []  # The layers whose output is rounded.
        for block in classifier.blocks:
            self._plan(block)
        # The first row is the normalised image's.
        initial = np.zeros((len(self._rounding) + 1, 2), np.float32)
        self.ranges = keras.Variable(initial, trainable=False, aggregation="mean", name="ranges")
        self.variables = [self.ranges]

    def _refuse(self, layer: keras.Layer) -> InputError:
        kind, function = type(layer).__name__, getattr(layer, "activation", None)
        if function not in (None, keras.activations.linear):
            kind += f" with {getattr(function, '__name__', 'its own function')}"
        return cannot_simulate(self._name, f"it has the layer {layer.name} ({kind})")

    def _plan(self, block: keras.Layer) -> None:
        nodes = layer_calls(block)
        if nodes is None:
            raise self._refuse(block)
        readers = defaultdict(list)
        for node in nodes:
            for tensor in node.input_tensors:
                readers[id(tensor)].append(node.operation)
        for node in nodes:
            layer, following = node.operation, readers[id(node.outputs[0])]
            after = following[0] if len(following) == 1 else None
            norm = after if isinstance(after, _layers.BatchNormalization) else None
            if isinstance(layer, _RANGE_KEEPING):
                continue
            if isinstance(layer, _CONVOLUTIONS):
                linear = layer.activation is keras.activations.linear
                if not linear and (norm or layer.activation not in _CLAMPS):
                    raise self._refuse(layer)
                self._convolutions.append((layer, norm))
                if norm:
                    continue
            elif not (
                _is_clamp(layer)
                or isinstance(layer, _MERGES)
                or any(layer is folded for _, folded in self._convolutions)
            ):
                raise self._refuse(layer)
            if not _is_clamp(after):
                self._rounding.append(layer)

    def inferring(self) -> contextlib.AbstractContextManager[None]:
        """What is traced in here computes what the int8 file will."""
        return self._simulating(None, None)

    def learning(self, step: tf.Tensor, delay: int) -> contextlib.AbstractContextManager[None]:
        """Tracks the ranges at every step, and rounds from step `delay` on."""
        rate = tf.maximum(1 / (tf.cast(step, tf.float32) + 1), _RANGE_RATE)
        return self._simulating(rate, step >= delay)

    @contextlib.contextmanager
    def _simulating(self, rate: tf.Tensor | None, active: tf.Tensor | None) -> Iterator[None]:
        learning = rate is not None
        ranges = tf.unstack(self.ranges.value)

        def if_active(rounded: tf.Tensor, plain: tf.Tensor) -> tf.Tensor:
            return tf.where(active, rounded, plain) if learning else rounded

        def rounded(row: int, x: tf.Tensor, track: bool = True) -> tf.Tensor:
            if learning and track:
                seen = tf.stack([tf.minimum(tf.reduce_min(x), 0), tf.maximum(tf.reduce_max(x), 0)])
                ranges[row] += rate * (tf.stop_gradient(seen) - ranges[row])
            low, high = ranges[row][0], tf.maximum(ranges[row][1], _TINY)
            return if_active(tf.quantization.fake_quant_with_min_max_vars(x, low, high), x)

        def convolution(
            layer: keras.Layer, norm: keras.Layer | None, _: object, inputs: tf.Tensor
        ) -> tf.Tensor:
            kernel = tf.convert_to_tensor(layer.kernel)
            bias = tf.convert_to_tensor(layer.bias) if layer.use_bias else None
            depthwise = isinstance(layer, _layers.DepthwiseConv2D)
            # Rounding per channel commutes with BatchNorm's scale, so training need not fold it.
            if norm and not learning:
                scale = tf.math.rsqrt(norm.moving_variance.value + norm.epsilon)
                scale = scale * norm.gamma.value if norm.scale else scale
                kernel *= tf.reshape(scale, kernel.shape[2:]) if depthwise else scale
                bias = ((0 if bias is None else bias) - norm.moving_mean.value) * scale
                bias = bias + norm.beta.value if norm.center else bias
            kernel = if_active(_rounded_kernel(kernel, depthwise), kernel)
            outputs = _convolve(layer, inputs, kernel)
            return layer.activation(outputs if bias is None else tf.nn.bias_add(outputs, bias))

        def on_output(row: int, call: _Call, *args: object, **kwargs: object) -> tf.Tensor:
            return rounded(row, call(*args, **kwargs))

        def on_input(
            row: int, track: bool, call: _Call, inputs: tf.Tensor, **options: object
        ) -> tf.Tensor:
            return call(rounded(row, inputs, track), **options)

        wrappers: list[tuple[keras.Layer, _Call]] = [
            (self._first_block, functools.partial(on_input, 0, True)),
            # TFLite pools in int8 too, within the last layer's range.
            (self._head, functools.partial(on_input, -1, False)),
        ]
        for layer, norm in self._convolutions:
            wrappers.append((layer, functools.partial(convolution, layer, norm)))
            if norm and not learning:
                wrappers.append((norm, lambda _, inputs, **__: inputs))
        for row, layer in enumerate(self._rounding, 1):
            wrappers.append((layer, functools.partial(on_output, row)))
        with contextlib.ExitStack() as stack:
            for layer, wrapper in wrappers:
                stack.enter_context(intercepted(layer, wrapper))
            yield
        if learning:
            self.ranges.assign(tf.stack(ranges))
