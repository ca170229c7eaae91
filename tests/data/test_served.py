"""Every kind of image, through a real training run and then through its export."""

import numpy as np
import pytest
import tensorflow as tf

from estimator_cls import train as train_command
from estimator_cls.config import DataConfig
from estimator_cls.data.convert import to_servable
from estimator_cls.data.images.spec import ImageSpec
from estimator_cls.data.inputs import eval_dataset
from tests.data.kinds import ALL_KINDS, CONVERTED_KINDS


def test_training_and_serving_see_the_same_picture(root, put, load, tmp_path):
    for number, (kind, raw) in enumerate(ALL_KINDS.items()):
        put(f"{number % 2}/{kind}.jpg", content=raw)
    flags = {"data": root, "model_dir": tmp_path / "run", "cache_dir": tmp_path / "cache"}
    flags |= {"network": "small_cnn", "image_size": "16x24", "batch_size": 16, "max_steps": 12}
    flags |= {"gpu": "none", "set": "data.max_megapixels=0.25", "strict": True}
    arguments = [f"--{name}={value}" for name, value in flags.items()]
    assert train_command.main(arguments) == 0

    (version,) = (tmp_path / "run/export/final").glob("[0-9]*")
    signatures = tf.saved_model.load(str(version)).signatures
    examples = load().select("all")
    spec = ImageSpec(16, 24, resize_mode="stretch")
    dataset = eval_dataset(examples, num_classes=2, spec=spec, config=DataConfig(), batch_size=100)
    ((features, _),) = dataset
    trained = signatures["pixels"](image=features["image"])["probabilities"].numpy()

    def serve(files):
        return signatures["serving_default"](image_bytes=tf.constant(files))["probabilities"]

    files = [to_servable((root / example.id).read_bytes()) for example in examples]
    np.testing.assert_allclose(serve(files), trained, atol=1e-6)
    assert np.ptp(trained[:, 0]) > 1e-4, "the answers must depend on the picture"
    with pytest.raises(tf.errors.InvalidArgumentError, match="It takes JPEG, PNG"):
        serve([CONVERTED_KINDS["tiff"]])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"over 0\.25 megapixels"):
        serve([tf.io.encode_png(np.zeros((501, 500, 3), np.uint8)).numpy()])
