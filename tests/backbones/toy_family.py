"""A whole backbone family, as a newcomer would add it to `backbones/families/`."""

from dataclasses import dataclass

from estimator_cls.backbones.network import Network, Tap

_WIDTH, _BLOCKS, _PATCH_SIZE = 12, 2, 4


@dataclass(frozen=True)
class Toy(Network):
    """Dense layers on each patch. It has no class token, and a seed stands for its weights."""

    @classmethod
    def listed(cls):
        toy = cls(
            "toy", "a seed", image_size=16, patch_size=_PATCH_SIZE, prefix_tokens=0, gflops=1e-4
        )
        return (toy,)

    @property
    def taps(self):
        return tuple(Tap(depth=1 + block, width=_WIDTH) for block in range(1, _BLOCKS + 1))

    def build_blocks(self, options):
        import keras

        def weights(seed):
            return keras.initializers.GlorotUniform(seed if options.load_weights else None)

        patches = keras.layers.Conv2D(
            _WIDTH, _PATCH_SIZE, _PATCH_SIZE, kernel_initializer=weights(0)
        )
        layers = [keras.Input((*options.size, 3)), patches, keras.layers.Reshape((-1, _WIDTH))]
        blocks = [keras.Sequential(layers, name="stem")]
        for number in range(1, _BLOCKS + 1):
            blocks.append(keras.layers.Dense(_WIDTH, "tanh", kernel_initializer=weights(number)))
            blocks[-1].build((None, None, _WIDTH))
        return blocks
