"""A backbone with a head, of which any stretch can be run on its own."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from estimator_cls.backbones.batch_norm import configure_batch_norm
from estimator_cls.backbones.catalogue import listed_network
from estimator_cls.backbones.fusing import fusing_if_faster
from estimator_cls.backbones.network import BuildOptions, Network
from estimator_cls.compat.keras_internals import (
    intercepted,
    numbering_layers_afresh,
    own_variables,
    sublayers,
)
from estimator_cls.compat.tf_internals import PYTHON_OPS, must_compile
from estimator_cls.errors import InputError, did_you_mean
from estimator_cls.models.heads import LinearHead, ReadoutHead, WildcatHead, as_grid, pool
from estimator_cls.models.patch_head import PatchHead
from estimator_cls.models.pooling import class_token_and_patches, normalised, pool_tokens
from estimator_cls.models.spec import HeadStage, ModelSpec, StageSchedule
from estimator_cls.models.weight_files import numbered
from estimator_cls.support.urls import local

__all__ = ["Classifier"]

_NAMES_SHOWN = 40


def _last_names(names: Sequence[str]) -> str:
    """List the last layers' names for a message, since those are what people fine-tune."""
    return ("..., " if len(names) > _NAMES_SHOWN else "") + ", ".join(names[-_NAMES_SHOWN:])


def _build_blocks(spec: ModelSpec, load_weights: bool) -> list[keras.Layer]:
    settings = spec.settings
    published = load_weights and settings.pretrained is not False and not spec.warm_start.path
    weights = local(settings.weights) if published and settings.weights else None
    if weights and not weights.exists():
        raise InputError(f"model.weights: there is no {weights}. Check the path.")
    options = BuildOptions(
        settings.tile_size or spec.image_size, published, weights, spec.plugins.options
    )
    with numbering_layers_afresh():
        blocks = spec.network.build_blocks(options)
    configure_batch_norm(blocks, settings, spec.sync_batch_norm, spec.deterministic)
    return blocks


def _normalised_pixels(pixels: tf.Tensor, network: Network) -> tf.Tensor:
    mean, std = 255 * np.array([network.mean, network.std], np.float32)
    normalised_pixels = (pixels - mean) * (1 / std)
    return tf.reverse(normalised_pixels, [3]) if network.bgr else normalised_pixels


class Classifier:
    """A chain of blocks and a head.

    Depth 0 is the pixels, depth k the output of block k, and `full_depth` the head's input. Above
    a block that the head reads, an image's activations are flat, and end in what was pooled there.
    If the input is cut into tiles, an image's tokens are those of all its tiles in turn.
    `blocks` are those of another classifier of the same network, which saves loading them again.
    """

    def __init__(
        self, spec: ModelSpec, load_weights: bool = True, blocks: Sequence[keras.Layer] = ()
    ) -> None:
        network, model, num_classes = spec.network, spec.settings, len(spec.class_names)
        self.network, self.spec = network, spec
        self.blocks = list(blocks) or _build_blocks(spec, load_weights)
        self._shapes: list[tuple[int, ...]] = [(*(model.tile_size or spec.image_size), 3)]
        for depth, layer in enumerate(self.blocks):
            inputs = self._shapes[0 if depth in network.parts else depth]
            outputs = layer.compute_output_spec(keras.KerasTensor((None, *inputs)))
            self._shapes.append(tuple(outputs.shape[1:]))
        self._tiling = spec.tiling
        if self._tiling:
            tokens = [(self._tiling.count * count, width) for count, width in self._shapes[1:]]
            self._shapes = [(*spec.image_size, 3), *tokens]
        if not blocks:
            network.check_taps([shape[-1] for shape in self._shapes[1:]])
        # The outputs that the head reads, from the input up. Blocks above them never run.
        self.taps = [network.taps[block - 1] for block in spec.read_blocks]
        if self.taps:
            depth = self.taps[-1].depth
            dropped = self.blocks[depth:]
            del self.blocks[depth:], self._shapes[depth + 1 :]
            if dropped and model.head == "patches" and network.ends_in_normalisation:
                # Its gains favour the channels that the network has found to be telling.
                self.blocks.append(dropped[-1])
                self._shapes.append(self._shapes[-1])
        self.full_depth = len(self.blocks)
        self.head = self._build_head(num_classes, model.dropout or 0.0)
        self.variables = [v for part in (*self.blocks, self.head) for v in part.variables]
        self._learnable = {id(v) for v in self.variables if v.trainable}
        # The listed networks are tested for this.
        if load_weights and not blocks and not listed_network(network.name):
            _refuse_unservable(network.name, self.feature_map, self._shapes[0])

    def _build_head(self, num_classes: int, dropout: float) -> LinearHead:
        settings, readout, last = self.spec.settings, self.spec.readout, self._shapes[-1]
        if readout:
            self._head_shape: tuple[int, ...] = (readout.floats(self.network.widths),)
            return ReadoutHead(self._head_shape, num_classes, dropout, last[-1])
        self._head_shape = tuple(self.head_input(tf.zeros((1, *last))).shape[1:])
        if settings.head == "patches":
            return PatchHead(self._head_shape, num_classes, settings.good_centres or 0)
        if settings.head == "wildcat":
            return WildcatHead(self._head_shape, num_classes, dropout, settings.wildcat)
        return LinearHead(self._head_shape, num_classes, dropout)

    def head_input(self, output: tf.Tensor) -> tf.Tensor:
        """Take what a head without a read-out gets of the last block. The cache stores this."""
        if self.spec.settings.head == "linear":
            return pool(self.readable(output, self.full_depth))
        cells = self.as_map(output, self.full_depth)
        if self.spec.settings.head == "wildcat":
            return cells
        return cells * tf.math.rsqrt(tf.reduce_sum(cells * cells, axis=3, keepdims=True) + 1e-12)

    def as_map(self, output: tf.Tensor, depth: int) -> tf.Tensor:
        """Arrange the output of the block at a depth as [N, height, width, channels]."""
        has_grid = self.network.part_at(depth).patch_size or len(output.shape) == 4
        return as_grid(self.readable(output, depth), self.grid_at(depth) if has_grid else None)

    def _by_tile(self, tokens: tf.Tensor) -> tf.Tensor:
        assert self._tiling
        return tf.reshape(tokens, [-1, tokens.shape[1] // self._tiling.count, tokens.shape[2]])

    def readable(self, output: tf.Tensor, depth: int) -> tf.Tensor:
        """Prepare the output of the block at a depth for pooling. A tapped map becomes tokens."""
        tap = next((tap for tap in self.network.taps if tap.depth == depth), None)
        prefix_tokens = self.network.part_at(depth).prefix_tokens
        if tap and tap.prefix_tokens is not None:
            prefix_tokens = tap.prefix_tokens
        if len(output.shape) == 4 and tap in self.taps:
            _, height, width, channels = output.shape
            output, prefix_tokens = tf.reshape(output, [-1, height * width, channels]), 0
        if len(output.shape) != 3:
            return output
        if self._tiling:
            tokens = class_token_and_patches(self._by_tile(output), prefix_tokens)
            tokens = self._tiling.stitched(tokens)
        else:
            tokens = class_token_and_patches(output, prefix_tokens)
        return normalised(tokens) if tap and tap in self.taps and tap.needs_normalising else tokens

    def grid_at(self, depth: int) -> tuple[int, int]:
        """The rows and columns of the patches, or of the map, that the block at a depth gives."""
        shape, patch = self._shapes[depth], self.network.part_at(depth).patch_size or 1
        height, width = self.spec.image_size
        return (shape[0], shape[1]) if len(shape) == 3 else (height // patch, width // patch)

    def output_shape(self, depth: int) -> tuple[int, ...]:
        """The shape of what the block at a depth gives for one image."""
        return self._shapes[depth]

    def shape_at(self, depth: int) -> tuple[int, ...]:
        """The shape of one image's activations at a depth."""
        if depth == self.full_depth:
            return self._head_shape
        widths = [tap.width for tap in self.taps]
        width_below = sum(tap.width for tap in self.taps if tap.depth < depth)
        if not width_below:
            return self._shapes[depth]
        carried = width_below * self._head_shape[0] // sum(widths)
        return (math.prod(self._shapes[depth]) + carried,)

    def bytes_at(self, depth: int) -> int:
        """The size of one image's activations at a depth."""
        return 4 * math.prod(self.shape_at(depth))

    def _through_blocks(
        self, x: tf.Tensor, start: int, stop: int, learning_from: int | None, pixels: tf.Tensor
    ) -> tf.Tensor:
        if self._tiling and start:
            x = self._by_tile(x)
        for depth in range(start, stop):
            if depth in self.network.parts:
                x = _normalised_pixels(pixels, self.network.parts[depth])
                x = self._tiling.cut(x) if self._tiling else x
            learning = learning_from is not None and depth >= learning_from
            x = self.blocks[depth](x, training=learning)
        return tf.reshape(x, [-1, *self._shapes[stop]]) if self._tiling else x

    def run(
        self, x: tf.Tensor, start: int, stop: int, learning_from: int | None = None
    ) -> tf.Tensor:
        """Run from depth `start` to `stop`, in training mode from block `learning_from` on."""
        if start == stop:
            return x
        readout = self.spec.readout
        if not readout:
            x = self._through_blocks(x, start, stop, learning_from, x)
            return self.head_input(x) if stop == self.full_depth else x
        pooled, pixels = [], x
        if start > self.taps[0].depth:
            token_floats = math.prod(self._shapes[start])
            pooled.append(x[:, token_floats:])
            x = tf.reshape(x[:, :token_floats], [-1, *self._shapes[start]])
        for depth in (tap.depth for tap in self.taps):
            if start <= depth < stop or depth == stop == self.full_depth:
                x, start = self._through_blocks(x, start, depth, learning_from, pixels), depth
                tokens, grid = self.readable(x, depth), self.grid_at(depth)
                pooled.insert(0, pool_tokens(tokens, readout.pooling, grid))
        if stop < self.full_depth:
            x = self._through_blocks(x, start, stop, learning_from, pixels)
            flat = [-1, math.prod(self._shapes[stop])]
            pooled.insert(0, tf.reshape(tf.cast(x, tf.float32), flat) if pooled else x)
        return tf.concat(pooled, axis=1) if len(pooled) > 1 else pooled[0]

    def feature_map(self, images: tf.Tensor) -> tf.Tensor:
        """Compute the last block's output, with nothing pooled."""
        return self._through_blocks(images, 0, self.full_depth, None, images)

    def tapped_tokens(self, images: tf.Tensor) -> Iterator[tuple[tf.Tensor, tuple[int, int]]]:
        """Yield the tokens and the grid of each block that the head reads, from the input up."""
        x, start = images, 0
        for tap in self.taps:
            x, start = self._through_blocks(x, start, tap.depth, None, images), tap.depth
            yield self.readable(x, tap.depth), self.grid_at(tap.depth)

    @functools.cached_property
    def layers(self) -> dict[str, tuple[int, keras.Layer]]:
        """By name, the layers whose output can be recorded, each with its block's depth."""
        return {
            layer.name: (depth, layer)
            for depth, block in enumerate(self.blocks)
            for layer in (block.layers if isinstance(block, keras.Model) else [block])
            if not isinstance(layer, keras.layers.InputLayer)
        }

    def output_layer(self, depth: int) -> str:
        """The name of the last layer of the block at a depth."""
        return [name for name, (at, _) in self.layers.items() if at <= depth][-1]

    def depth_of_layer(self, name: str) -> int:
        """The depth of a layer's block. Raise `InputError` if there is no such layer."""
        if name not in self.layers:
            ends = list(dict.fromkeys(map(self.output_layer, range(self.full_depth))))
            raise InputError(
                f"{self.network.name} has no layer {name!r}.{did_you_mean(name, self.layers)} "
                f"Its blocks end in: {_last_names(ends)}."
            )
        return self.layers[name][0]

    @contextlib.contextmanager
    def recording(self, names: Sequence[str]) -> Iterator[dict[str, tf.Tensor]]:
        """Yields a dict that gets the named layers' outputs as they run."""
        outputs: dict[str, tf.Tensor] = {}

        def recorded(
            name: str, call: Callable[..., tf.Tensor], *args: object, **kwargs: object
        ) -> tf.Tensor:
            outputs[name] = call(*args, **kwargs)
            return outputs[name]

        with contextlib.ExitStack() as stack:
            for name in dict.fromkeys(names):
                self.depth_of_layer(name)
                layer = self.layers[name][1]
                stack.enter_context(intercepted(layer, functools.partial(recorded, name)))
            yield outputs

    def named_weights(self) -> dict[str, keras.Variable]:
        """The weights by their distinct names, without the state of dropout's generators."""
        weights = {id(v) for part in (*self.blocks, self.head) for v in part.weights}
        named = zip(numbered(v.path for v in self.variables), self.variables, strict=True)
        return {name: variable for name, variable in named if id(variable) in weights}

    def positions_in_layers(self) -> dict[int, int]:
        """By a weight's id, its number within its layer, which is all that a Keras file records."""
        return {
            id(variable): position
            for layer in sublayers(*self.blocks, self.head)
            for position, variable in enumerate(own_variables(layer))
        }

    def changing_weights(self, depth: int) -> list[tuple[str, keras.Variable]]:
        """The weights that training from `depth` on may change, BatchNorm's statistics included."""
        ids = {id(v) for part in self.blocks[depth:] for v in part.weights if v.dtype == "float32"}
        ids |= {id(self.head.kernel), id(self.head.bias)}
        return [(name, v) for name, v in self.named_weights().items() if id(v) in ids]

    @property
    def last_start(self) -> int:
        """The last depth at which a block reads the pixels. No run can begin between 0 and it."""
        return max(start for start in self.network.parts if start < max(self.full_depth, 1))

    @property
    def tuned_depth(self) -> int:
        """How many blocks, from the input on, stay as they are in tuning."""
        if self.spec.tuned_prefixes:
            return self._depth_of_prefixes(self.spec.tuned_prefixes)
        share = self.spec.tuned_share
        if share >= 1:
            return 0
        last_part = list(enumerate(self.blocks))[self.last_start :]
        heavy = [depth for depth, block in last_part if any(v.ndim > 1 for v in block.weights)]
        return heavy[-max(round(share * len(heavy)), 1)] if heavy else 0

    def frozen_depth(self, stage: StageSchedule) -> int:
        """How many blocks, from the input on, stay as they are in `stage`."""
        return self.full_depth if isinstance(stage, HeadStage) else self.tuned_depth

    def check_prefix(self, prefix: str, setting: str) -> None:
        """Raise `InputError`, naming `setting`, if no variable's name starts with `prefix`."""
        paths = [[v.path for v in part.weights] for part in (*self.blocks, self.head)]
        if not any(path.startswith(prefix) for part in paths for path in part):
            names = list(dict.fromkeys(part[0].rpartition("/")[0] for part in paths if part))
            keywords = "auto, all, head, or " if setting == "--trainable" else ""
            raise InputError(
                f"{setting} {prefix} matches no layer of {self.network.name}. Give {keywords}the "
                f"start of a name such as: {_last_names(names)}."
            )

    def _depth_of_prefixes(self, prefixes: Sequence[str]) -> int:
        """The depth of the first block that has a variable under one of `prefixes`."""
        for prefix in prefixes:
            self.check_prefix(prefix, "--trainable")
        if tuple(prefixes) == ("head",):
            return self.full_depth  # A network's own layer may have a name that starts so too.
        return next(
            depth
            for depth, part in enumerate((*self.blocks, self.head))
            if any(variable.path.startswith(tuple(prefixes)) for variable in part.weights)
        )

    def unfreeze(
        self, depth: int, prefixes: Sequence[str] = (), batch_norm: bool = True
    ) -> list[tuple[keras.Variable, int]]:
        """The variables to train, each with its block's depth.

        They are the head's, and from `depth` on those under `prefixes`, or all. A BatchNorm that
        is not among them keeps to its stored statistics.
        """
        chosen = [(variable, self.full_depth) for variable in (self.head.kernel, self.head.bias)]
        for position, block in enumerate(self.blocks):
            wanted = {
                id(variable): variable
                for variable in (block.weights if position >= depth else ())
                if id(variable) in self._learnable
                and variable.path.startswith(tuple(prefixes) or "")
            }
            for layer in sublayers(block):
                if isinstance(layer, keras.layers.BatchNormalization):
                    weight_ids = {id(variable) for variable in layer.weights}
                    layer.trainable = batch_norm and not weight_ids.isdisjoint(wanted)
                    for key in () if layer.trainable else weight_ids:
                        wanted.pop(key, None)
            chosen += [(variable, position) for variable in wanted.values()]
        return chosen

    @contextlib.contextmanager
    def computing_in(self, dtype: str) -> Iterator[None]:
        """Trace for speed in here, and not for an export. The variables stay float32."""
        layers = sublayers(*self.blocks)
        policies = [layer.dtype_policy for layer in layers]
        for layer in layers if dtype != "float32" else ():
            layer.dtype_policy = f"mixed_{dtype}"
        try:
            with fusing_if_faster(dtype):
                yield
        finally:
            for layer, policy in zip(layers, policies, strict=True):
                layer.dtype_policy = policy


def _refuse_unservable(name: str, forward: Callable[..., tf.Tensor], size: tuple[int, ...]) -> None:
    """Refuse, before any training, a network whose export a server could not run."""
    traced = tf.function(forward, autograph=False).get_concrete_function(
        tf.TensorSpec([None, *size])
    )
    graph = traced.graph.as_graph_def()
    inner = [node for function in graph.library.function for node in function.node_def]
    for node in [*graph.node, *inner]:
        if must_compile(node.attr) or node.op.startswith("Xla"):
            raise InputError(
                f"{name} needs XLA at {node.name}, which TensorFlow Serving does not enable on a "
                "CPU. Keras compiles grouped convolutions so. Replace that layer, or choose "
                "another network."
            )
        if node.op in PYTHON_OPS:
            raise InputError(
                f"{name} calls Python at {node.name}, which a server cannot. Write that layer in "
                "TensorFlow or Keras ops."
            )
