import numpy as np
import pytest

from estimator_cls.config import DataConfig
from estimator_cls.config.augment import AugmentConfig
from estimator_cls.data import inputs, read_encoded
from estimator_cls.data.images.preprocess import ImageSpec, preprocess_batch
from estimator_cls.data.index import Example, Source
from estimator_cls.data.sampling import Order, example_weights
from estimator_cls.errors import InputError
from tests.data.kinds import encode, picture

SPEC = ImageSpec(12, 16, crop_fraction=0.8)
EVERYTHING = {name: 0.5 for name in AugmentConfig.model_fields if name.endswith("_probability")}


@pytest.fixture
def examples(put, load):
    for number in range(7):
        image = picture(number, 12 + 9 * number, 60 - 5 * number)
        put(f"{'ab'[number % 2]}/{number}.png", content=encode(image))
    return load().select("all")


def batches(examples, count, seed=0, start_step=0, batch_size=4, **settings):
    dataset = inputs.train_dataset(
        examples,
        num_classes=2,
        spec=SPEC,
        config=DataConfig(**settings),
        batch_size=batch_size,
        seed=seed,
        start_step=start_step,
    )
    assert dataset.element_spec[0]["image"].shape == (batch_size, 12, 16, 3)
    return [{**features, **labels} for features, labels in dataset.take(count).as_numpy_iterator()]


def test_a_batch_depends_on_seed_and_step_alone(examples):
    reference = batches(examples, 8, augment=EVERYTHING)
    np.testing.assert_equal(batches(examples, 3, start_step=5, augment=EVERYTHING), reference[5:])
    scarce = {"memory_cache_mb": 0.003, "threads": 1, "prefetch": 0}
    np.testing.assert_equal(batches(examples, 8, augment=EVERYTHING, **scarce), reference)
    other = batches(examples, 1, seed=1, augment=EVERYTHING)
    assert not np.array_equal(other[0]["image"], reference[0]["image"])
    for batch in reference:
        assert 0 <= batch["image"].min() <= batch["image"].max() <= 255
        np.testing.assert_allclose(batch["targets"].sum(axis=1), 1, rtol=1e-6)


@pytest.mark.parametrize(("megabytes", "reads"), [(1, 7), (0, 28)])
def test_images_are_decoded_once_if_memory_allows(examples, monkeypatch, megabytes, reads):
    read = []
    monkeypatch.setattr(
        inputs, "read_decodable", lambda own, _: read.append(own) or read_encoded(own)
    )
    config = DataConfig(memory_cache_mb=megabytes)
    dataset = inputs.train_dataset(
        examples, num_classes=2, spec=SPEC, config=config, batch_size=7, seed=0, stop_step=1
    )
    assert sum(1 for _ in range(4) for _ in dataset) == 4
    assert len(read) == reads


@pytest.mark.parametrize("central", [0, 1])
def test_training_frames_an_image_as_evaluation_does(examples, central):
    """A central crop goes through augmentation's own resizing, and no crop through the graph's."""
    augment = {"crop_probability": 0, "flip_horizontal": 0, "central_crop_probability": central}
    augment |= {"zoom_out_probability": 0, "central_crop_fraction": SPEC.crop_fraction}
    (batch,) = batches(examples, 1, batch_size=7, shuffle=False, augment=augment)
    expected = preprocess_batch([read_encoded(example) for example in examples], SPEC)
    assert np.abs(batch["image"] - expected).max() <= (8 if central else 0.5)
    assert np.abs(batch["image"] - expected).mean() < 1


def test_index_batches_are_the_training_order(examples):
    config = {"class_weights": {"a": 3}, "balanced_sampling": True}
    arguments = {"num_classes": 2, "config": DataConfig(**config), "batch_size": 4, "seed": 0}
    positions = list(inputs.index_batches(examples, start_step=10**12, **arguments).take(70))
    trained = batches(examples, 70, start_step=10**12, **config)
    weights = example_weights(examples, 2, arguments["config"])
    for own, batch in zip(positions, trained, strict=True):
        np.testing.assert_array_equal(batch["targets"], inputs.targets_of(examples, 2)[own])
        np.testing.assert_array_equal(batch["weights"], weights[own])


def test_evaluation_gives_every_example_once(examples):
    dataset = inputs.eval_dataset(
        examples, num_classes=2, spec=SPEC, config=DataConfig(), batch_size=3
    )
    expected = preprocess_batch([read_encoded(example) for example in examples], SPEC)
    for _ in ("decoded", "kept"):
        images, labels = zip(*dataset.as_numpy_iterator(), strict=True)
        np.testing.assert_array_equal(np.concatenate([own["image"] for own in images]), expected)
        assert [own["targets"].argmax(1).tolist() for own in labels] == [[0, 0, 0], [0, 1, 1], [1]]
        assert [own["weights"].tolist() for own in labels] == [[1] * 3, [1] * 3, [1]]


def test_a_view_depends_on_the_image_and_not_on_its_neighbours(examples):
    def view(own, number, batch_size=3):
        config = DataConfig(augment=EVERYTHING)
        dataset = inputs.view_dataset(
            own, spec=SPEC, config=config, batch_size=batch_size, seed=0, view=number
        )
        return np.concatenate(list(dataset))

    np.testing.assert_array_equal(
        view(examples, 0), preprocess_batch(list(map(read_encoded, examples)), SPEC)
    )
    first = view(examples, 1)
    np.testing.assert_array_equal(view(examples[:1:-1], 1, batch_size=2), first[:1:-1])
    assert not np.array_equal(view(examples, 2), first)


def labelled(*labels):
    return [Example("", own, "", 1, 1, Source(""), tuple(map(str, own))) for own in labels]


def test_each_epoch_is_a_fresh_permutation():
    epochs = Order(labelled(*[(0,)] * 10), 1, DataConfig(), 4, seed=-1).batches(0, 5).reshape(2, 10)
    assert np.sort(epochs).tolist() == [list(range(10))] * 2
    assert epochs[0].tolist() != epochs[1].tolist()


def test_balanced_sampling_draws_classes_equally():
    skewed = labelled(*[(0,)] * 90, *[(1,)] * 10)
    drawn = Order(skewed, 2, DataConfig(balanced_sampling=True), 100, seed=0).batches(0, 20)
    assert (drawn >= 90).mean() == pytest.approx(0.5, abs=0.01)
    assert set(drawn.flat) == set(range(100))


def test_class_weights(put, load_training):
    skewed = labelled((0,), (0,), (0,), (1,))
    assert example_weights(skewed, 2, DataConfig()).tolist() == [1] * 4
    balanced = example_weights(skewed, 2, DataConfig(class_weights="balanced"))
    assert balanced == pytest.approx([2 / 3, 2 / 3, 2 / 3, 2])
    named = example_weights(labelled((0,), (1,), (0, 1)), 2, DataConfig(class_weights={"1": 3}))
    assert named == pytest.approx([0.5, 1.5, 1])
    put("cat/1.png", "dog/1.png")
    with pytest.raises(InputError, match=r"'dogs', which is not a class. Did you mean dog"):
        load_training(class_weights={"dogs": 2})
