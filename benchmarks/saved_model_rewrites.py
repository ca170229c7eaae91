"""Times rewrites of the default network's blocks in graph mode, in turn, on random weights.

TF_ENABLE_ONEDNN_OPTS=0 python benchmarks/saved_model_rewrites.py      # and again with 1
"""

import statistics
import time
from collections.abc import Callable

import numpy as np
import tensorflow as tf

TOKENS, WIDTH, HEADS, BLOCKS = 145, 384, 6, 12
# Each has the rewrites of those before it.
STEPS = [
    "LayerNorm in its usual form",
    "LayerNorm centring once, as it is exported",
    "The scales folded into the weights, and one product for queries, keys and values",
    "The weights as constants",
]


def blocks(step: int) -> Callable[[np.ndarray], object]:
    def weights(*shape: int) -> tf.Tensor:
        if step >= 3:
            return tf.constant(np.random.default_rng().normal(0, 0.03, shape), tf.float32)
        return tf.Variable(tf.random.normal(shape, 0, 0.03)).value()

    def dense(x: tf.Tensor, width: int) -> tf.Tensor:
        return tf.nn.bias_add(x @ weights(x.shape[1], width), weights(width))

    def scaled(x: tf.Tensor) -> tf.Tensor:
        return x if step >= 2 else x * weights(WIDTH)

    def normalised(x: tf.Tensor) -> tf.Tensor:
        mean = tf.reduce_mean(x, 1, True)
        centred = x - mean
        squares = tf.square(centred) if step else tf.math.squared_difference(x, mean)
        x = centred * tf.math.rsqrt(tf.reduce_mean(squares, 1, True) + 1e-6)
        return x if step >= 2 else scaled(x) + weights(WIDTH)

    def by_head(x: tf.Tensor, count: int) -> list[tf.Tensor]:
        split = tf.reshape(dense(x, count * WIDTH), [-1, TOKENS, count * HEADS, WIDTH // HEADS])
        return tf.split(tf.transpose(split, [0, 2, 1, 3]), count, 1)

    with tf.Graph().as_default():
        tokens = tf.compat.v1.placeholder(tf.float32, [None, TOKENS, WIDTH])
        x = tf.reshape(tokens, [-1, WIDTH])
        for _ in range(BLOCKS):
            y = normalised(x)
            query, key, value = by_head(y, 3) if step >= 2 else (by_head(y, 1)[0] for _ in "qkv")
            scores = tf.matmul(query, key, transpose_b=True)
            mixed = tf.nn.softmax(scores if step >= 2 else scores / 8) @ value
            x += scaled(dense(tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [-1, WIDTH]), WIDTH))
            x += scaled(dense(tf.nn.gelu(dense(normalised(x), 4 * WIDTH)), WIDTH))
        session = tf.compat.v1.Session()
        session.run(tf.compat.v1.global_variables_initializer())
        return session.make_callable(tf.reduce_mean(x), [tokens])


if __name__ == "__main__":
    calls = [blocks(step) for step in range(len(STEPS))]
    for batch, rounds in ((1, 40), (8, 4)):
        tokens = np.random.default_rng(0).standard_normal((batch, TOKENS, WIDTH), np.float32)
        times: list[list[float]] = [[] for _ in calls]
        for _ in range(rounds):
            for call, own in zip(calls, times, strict=True):
                started = time.perf_counter()
                call(tokens)
                own.append(1000 * (time.perf_counter() - started) / batch)
        for name, own in zip(STEPS, times, strict=True):
            print(f"{statistics.median(own[1:]):5.1f} ms an image in batches of {batch}: {name}")
