import io

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from estimator_cls import preview
from estimator_cls.config import DataConfig
from estimator_cls.data.images.spec import ImageSpec
from estimator_cls.data.inputs import train_dataset
from estimator_cls.data.sheet import preview_pairs, write_tensorboard_pairs

ARGUMENTS = {"spec": ImageSpec(16, 24), "config": DataConfig(), "batch_size": 3, "seed": 4}


@pytest.fixture
def index(put, load):
    put("<b>cat/1.png", "<b>cat/2.png", "dog/1.png", "dog/2.png")
    return load()


def test_the_pairs_are_what_training_gets(index):
    examples = index.select("all")
    pairs = preview_pairs(index, count=5, **ARGUMENTS)
    trained = train_dataset(examples, num_classes=2, **ARGUMENTS).take(2).unbatch().take(5)
    sources = {example.id: example.source.path for example in examples}
    for pair, (features, labels) in zip(pairs, trained.as_numpy_iterator(), strict=True):
        np.testing.assert_array_equal(pair.augmented, features["image"])
        assert pair.label == index.class_names[labels["targets"].argmax()] == pair.id.split("/")[0]
        with Image.open(sources[pair.id]) as original:
            np.testing.assert_array_equal(pair.original, original)


def test_the_pairs_go_to_tensorboard(index, tmp_path):
    logdir = tmp_path / "events"
    write_tensorboard_pairs(preview_pairs(index, count=3, **ARGUMENTS), logdir)
    (event,) = EventAccumulator(str(logdir)).Reload().Tensors("inputs/original_and_augmented")
    cards = [Image.open(io.BytesIO(png)) for png in event.tensor_proto.string_val[2:]]
    assert len({card.tobytes() for card in cards}) == 3


def test_the_command_writes_either_sheet(index, root, tmp_path, capsys):
    def run(output):
        places = ["--data", root, "--output", output, "--cache_dir", tmp_path / "cache"]
        return preview.main(
            [*map(str, places), "--image_size", "16x24", "--count", "6", "--batch_size", "2"]
        )

    assert (run(tmp_path / "a.png"), run(tmp_path / "a.html")) == (0, 0)
    with Image.open(tmp_path / "a.png") as sheet:
        assert sheet.size == (1612, 525)
    page = (tmp_path / "a.html").read_text()
    assert (page.count("<figure>"), page.count("&lt;b&gt;cat")) == (6, 6)
    assert (run(tmp_path / "a.pdf"), run(root / "dog/1.png")) == (2, 2)
    assert "inside the data" in capsys.readouterr().err
