"""Tiny classifiers, and quick ways to train them."""

import dataclasses
import json
import time

import pytest
import tensorflow as tf

from estimator_cls import Estimator, RunConfig, api
from estimator_cls.config import Config, load_config
from estimator_cls.estimator.devices.startup import distribution_strategy
from estimator_cls.models.classifier import Classifier
from estimator_cls.models.model_fn import model_fn
from estimator_cls.models.spec import ModelSpec
from estimator_cls.recipe.builder import RecipeBuilder
from estimator_cls.recipe.stats import DatasetStats, DeviceStats
from estimator_cls.training import resume, status
from estimator_cls.training.choosing import RecipeChooser
from estimator_cls.training.claiming import claim_run
from estimator_cls.training.completion import WorkLeft
from estimator_cls.training.fitting import fit_model
from estimator_cls.training.publishing import Publisher


def build_classifier(network, config, classes=2, load_weights=True):
    names = [f"class {number}" for number in range(classes)]
    return Classifier(ModelSpec.from_config(config, network, names), load_weights)


def save_preset(backbone, folder, size):
    backbone.save_to_preset(str(folder))
    converter = {"image_size": [size, size], "scale": [2 / 255] * 3, "offset": [-1] * 3}
    (folder / "image_converter.json").write_text(json.dumps({"config": converter}))
    return str(folder)


@pytest.fixture(scope="session")
def tiny_resnet(tmp_path_factory):
    """A keras-hub preset on disk, which counts as pretrained and needs no download."""
    import keras
    import keras_hub

    keras.utils.set_random_seed(0)
    backbone = keras_hub.models.ResNetBackbone(
        input_conv_filters=[64],
        input_conv_kernel_sizes=[3],
        stackwise_num_filters=[64, 16],
        stackwise_num_blocks=[1, 1],
        stackwise_num_strides=[1, 2],
        block_type="basic_block",
    )
    return save_preset(backbone, tmp_path_factory.mktemp("tiny_resnet"), 16)


def fit_run(data, folder, settings, hooks=()):
    """Train to the last checkpoint, as `train` would, and export nothing. Returns the folder."""
    request = load_config(overrides={"data.path": data, "project.model_dir": folder, **settings})
    with claim_run(request) as claim:
        index = resume.resumed_data(claim.run, claim.read_images())
        chooser = RecipeChooser(claim.run, claim.config, index, time.monotonic())
        draft, work = chooser.draft(), WorkLeft(is_unfinished=True)
        with status.running(claim, index, work):
            job = chooser.measure_and_decide(draft)
            status.begin(job, claim.changes, work)
            best = Publisher(job).exporters[0]
            best.export = lambda *_: None  # It still says which step a later stage starts from.
            fit_model(job, hooks, [best])
    return claim.run.path


def _api_train(data, folder, settings, hooks):
    return api.train(data, folder, config=Config(), settings=settings, hooks=hooks)


@pytest.fixture
def train(image_folder, tiny_resnet, tmp_path):
    """Trains the tiny ResNet. Keywords are `train` keys; other keys go in `settings`."""
    return _trainer(_api_train, image_folder, tiny_resnet, tmp_path)


@pytest.fixture
def fit(image_folder, tiny_resnet, tmp_path):
    """As `train`, but it stops at the checkpoint, and returns the run folder."""
    return _trainer(fit_run, image_folder, tiny_resnet, tmp_path)


def _trainer(start, image_folder, tiny_resnet, tmp_path):
    def run(name="run", data=image_folder, settings=(), hooks=(), **train_keys):
        chosen = {
            "model.network": tiny_resnet,
            "project.cache_dir": tmp_path / "cache",
            "export.exporters": "best",
            **{f"train.{key}": value for key, value in train_keys.items()},
            **dict(settings),
        }
        return start(data, tmp_path / name, chosen, hooks)

    return run


@pytest.fixture
def weights():
    """A checkpoint's classifier variables, by position and name."""

    def read(run, step=None):
        folder = run / "checkpoints"
        prefix = f"{folder}/{step}/model.ckpt" if step else tf.train.latest_checkpoint(str(folder))
        reader = tf.train.load_checkpoint(prefix)
        keys = [k for k in reader.get_variable_to_shape_map() if k.startswith("classifier/")]
        # Keras numbers its random generators per process, so their names differ between runs.
        kept = sorted(key for key in keys if "seed_generator" not in key)
        return {key.removeprefix("classifier/"): reader.get_tensor(key) for key in kept}

    return read


TINY_NETWORK = """
import keras

def build(input_shape, options):
    x = images = keras.Input(input_shape)
    for name in ("low", "high"):
        x = keras.layers.Conv2D(4, 3, 2, "same", name=f"{name}_conv")(x)
        if options.get("batch_norm", True):
            x = keras.layers.BatchNormalization(momentum=0.5, name=f"{name}_bn")(x)
        x = keras.layers.ReLU(name=f"{name}_relu")(x)
    return keras.Model(images, x)
"""


class Bench:
    """The classifier's model_fn on one fixed batch, without files or exports: far quicker."""

    def __init__(self, folder, settings, classes=3, multi_label=False):

        names = tuple(f"class {number}" for number in range(classes))
        stats = DatasetStats(8, 8, (8, 8), False, multi_label, names)
        recipe = RecipeBuilder(load_config(overrides=settings), stats, DeviceStats(0, 2)).build()
        self.config = recipe.config
        self.images = tf.random.stateless_uniform((8, *recipe.config.model.image_size, 3), [0, 0])
        self.images *= 255
        self.targets = tf.one_hot(tf.range(8) % classes, classes)
        stage = dataclasses.replace(recipe.stages[-1], batch_size=8)
        self.params = {"model": recipe.model, "stage": stage, "fresh": True}
        strategy = distribution_strategy(recipe.config.session)
        run_config = RunConfig(train_distribute=strategy, keep_checkpoint_max=0)
        self.estimator = Estimator(model_fn, folder, run_config, self.params)
        self.logged = []

    def input_fn(self):
        labels = {"targets": self.targets, "weights": tf.ones(8)}
        return tf.data.Dataset.from_tensors(({"image": self.images}, labels))

    def predict(self):
        return next(self.estimator.predict(self.input_fn, yield_single_examples=False))

    def train(self, steps):
        """The stored variables, as `object/name`, before the first step and after each."""
        from estimator_cls import EvalSpec, SessionRunHook, TrainSpec, train_and_evaluate

        history, bench = [], self

        class Recording(SessionRunHook):
            def before_run(self, run_context):
                if not history:
                    history.append(bench.variables())

            def after_run(self, run_context, run_values):
                history.append(bench.variables())
                bench.logged.append(run_values.results)

        parts = self.config.train.accumulation_steps
        spec = TrainSpec(self.input_fn, steps, [Recording()], accumulation_steps=parts)
        self.metrics, _ = train_and_evaluate(self.estimator, spec, EvalSpec(self.input_fn))
        return history

    def variables(self):
        return {
            f"{owner}/{getattr(v, 'path', v.name).removesuffix(':0')}": v.numpy()
            for owner, item in self.estimator._runtime.store.objects.items()
            for v in item.variables
        }


@pytest.fixture
def bench(tmp_path):
    """Keywords are `train` keys. The network is two convolutions, unless `settings` names one."""
    (file := tmp_path / "tiny.py").write_text(TINY_NETWORK)
    folders = (tmp_path / f"bench{number}" for number in range(100))

    def make(settings=(), classes=3, multi_label=False, folder=None, **train_keys):
        chosen = {"train.trainable": "all", "model.dropout": 0, **dict(settings)}
        if "model.network" not in chosen:
            chosen = {"plugins.architecture": f"{file}:build", "model.pixel_std": 100, **chosen}
        chosen |= {f"train.{key}": value for key, value in train_keys.items()}
        return Bench(folder or next(folders), chosen, classes, multi_label)

    return make
