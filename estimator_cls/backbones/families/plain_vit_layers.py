"""The layers of a `PlainViT`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_cls.backbones.arithmetic import (
    Block,
    as_float,
    attention,
    layer_norm,
    patches_as_rows,
    product,
    resizing_weights,
)
from estimator_cls.backbones.fusing import fusible
from estimator_cls.backbones.network import Size

__all__ = ["Embedding", "Encoder", "Top"]

_Layout = Mapping[str, Any]


def _for_each_image(tokens: tf.Tensor, batch: tf.Tensor) -> tf.Tensor:
    return tf.tile(as_float(tokens)[None], [tf.shape(batch)[0], 1, 1])


class Embedding(Block):
    """Turns pixels into the class token, any registers, and a token for each patch."""

    def __init__(self, layout: _Layout, size: Size) -> None:
        width, patch, grid = layout["width"], layout["patch_size"], layout["grid"]
        counts = {"cls_token": int(layout["class_token"]), "reg_token": layout["registers"]}
        self._rows, self._columns = size[0] // patch, size[1] // patch
        super().__init__("embedding", (sum(counts.values()) + self._rows * self._columns, width))
        self._patch, self._grid, self._antialias = patch, grid, layout["antialias"]
        self.patches = self.dense("patches", 3 * patch * patch, width)
        positions = layout["positioned_prefix"] + grid * grid
        self.positions = self.variable("positions", (positions, width), "random_normal")
        self.prefix = [
            self.variable(name, (count, width), "random_normal")
            for name, count in counts.items()
            if count
        ]

    def _resized(self, positions: tf.Tensor) -> tf.Tensor:
        if (self._rows, self._columns) == (self._grid, self._grid):
            return positions
        down, across = (
            resizing_weights(self._grid, side, self._antialias).astype(np.float32)
            for side in (self._rows, self._columns)
        )
        rows = tf.matmul(down, tf.reshape(positions, [self._grid, -1]))
        by_column = tf.transpose(tf.reshape(rows, [self._rows, self._grid, -1]), [1, 0, 2])
        cells = tf.matmul(across, tf.reshape(by_column, [self._grid, -1]))
        cells = tf.transpose(tf.reshape(cells, [self._columns, self._rows, -1]), [1, 0, 2])
        return tf.reshape(cells, [self._rows * self._columns, -1])

    def call(self, images: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Compute the tokens."""
        rows = tf.cast(patches_as_rows(images, self._patch), self.compute_dtype)
        shape = [-1, self._rows * self._columns, self.shape[1]]
        positions, cells = as_float(self.positions), self._grid**2
        tokens = tf.reshape(as_float(product(rows, self.patches)), shape)
        tokens += self._resized(positions[-cells:])
        if not self.prefix:
            return tokens
        prefix = tf.concat([as_float(variable) for variable in self.prefix], axis=0)
        if positions.shape[0] > cells:
            prefix += positions[:-cells]
        return tf.concat([_for_each_image(prefix, tokens), tokens], axis=1)


class _AttentionBlock(Block):
    """The variables and the arithmetic of an attention, and of the two dense layers after it."""

    def _add_variables(self, layout: _Layout) -> None:
        width, hidden = layout["width"], layout["hidden"]
        self._heads, self._approximates = layout["heads"], layout["approximate_gelu"]
        self.query, self.key, self.value, self.mixing = (
            self.dense(f"attn_{name}", width, width) for name in ("q", "k", "v", "proj")
        )
        self.second_norm = self.norm("norm2", width)
        self.expansion = self.dense("mlp_fc1", width, hidden)
        self.projection = self.dense("mlp_fc2", hidden, width)

    def _attend(self, asking: tf.Tensor, rows: tf.Tensor, counts: tuple[int, int]) -> tf.Tensor:
        parts = product(asking, self.query), product(rows, self.key), product(rows, self.value)
        return as_float(product(attention(*parts, counts, self._heads), self.mixing))

    def _feed_forward(self, rows: tf.Tensor) -> tf.Tensor:
        hidden = product(layer_norm(rows, self.second_norm, self.compute_dtype), self.expansion)
        return as_float(product(tf.nn.gelu(hidden, self._approximates), self.projection))


class Encoder(_AttentionBlock):
    """One block of the transformer."""

    def __init__(self, name: str, shape: tuple[int, ...], layout: _Layout) -> None:
        super().__init__(name, shape)
        self.first_norm = self.norm("norm1", shape[1])
        self._add_variables(layout)
        names = ("layer_scale1", "layer_scale2") if layout["layer_scale"] else ()
        self.layer_scales = [self.variable(each, shape[1:], "ones") for each in names]

    def _scaled(self, rows: tf.Tensor, branch: int) -> tf.Tensor:
        return rows * as_float(self.layer_scales[branch]) if self.layer_scales else rows

    def call(self, tokens: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Add the attention's and the dense layers' results to the tokens."""
        return self._encode(tokens)

    @fusible
    def _encode(self, tokens: tf.Tensor) -> tf.Tensor:
        count, width = self.shape
        rows = tf.reshape(as_float(tokens), [-1, width])
        normalised = layer_norm(rows, self.first_norm, self.compute_dtype)
        rows += self._scaled(self._attend(normalised, normalised, (count, count)), 0)
        rows += self._scaled(self._feed_forward(rows), 1)
        return tf.reshape(rows, [-1, count, width])


class Top(_AttentionBlock):
    """The final normalisation. Under SigLIP, a learnt probe then pools the tokens into one more."""

    def __init__(self, shape: tuple[int, ...], layout: _Layout) -> None:
        self._pools = layout["attention_pool"]
        super().__init__("top", (shape[0] + self._pools, shape[1]))
        self.final_norm = self.norm("norm", shape[1])
        if self._pools:
            self.probe = self.variable("probe", (1, shape[1]), "random_normal")
            self._add_variables(layout)

    def call(self, tokens: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Normalise the tokens, and put any pooled one before them."""
        _, count, width = tokens.shape
        rows = layer_norm(tf.reshape(tokens, [-1, width]), self.final_norm, "float32")
        tokens = tf.reshape(rows, [-1, count, width])
        if not self._pools:
            return tokens
        probes = tf.reshape(_for_each_image(self.probe, tokens), [-1, width])
        probes, rows = (tf.cast(each, self.compute_dtype) for each in (probes, rows))
        pooled = self._attend(probes, rows, (1, count))
        pooled += self._feed_forward(pooled)
        return tf.concat([pooled[:, None], tokens], axis=1)
