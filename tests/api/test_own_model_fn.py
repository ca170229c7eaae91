"""A user's own `model_fn` under `train`, with our data, hooks, exporters and gate."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from estimator_cls import EstimatorSpec, SessionRunHook, api
from estimator_cls.__main__ import main
from estimator_cls.config import Config
from estimator_cls.errors import InputError
from examples.model_fn import model_fn

EXAMPLE = f"{Path(__file__).parents[2]}/examples/model_fn.py:model_fn"
QUICK = {"model.image_size": 16, "train.batch_size": 12, "export.exporters": "best"}
QUICK |= {"train.max_steps": 60, "train.eval_every_steps": 30, "train.learning_rate": 0.01}


@pytest.mark.slow
def test_the_example_trains_resumes_exports_and_passes_the_gate(image_folder, tmp_path, capsys):
    class Interrupting(SessionRunHook):
        def after_run(self, run_context, run_values):
            if run_context.step == 40:
                raise KeyboardInterrupt

    run, options = tmp_path / "run", {"config": Config(), "settings": QUICK}
    with pytest.raises(KeyboardInterrupt):
        api.train(image_folder, run, model_fn=EXAMPLE, hooks=[Interrupting()], **options)
    assert (
        main(["train", f"--data={image_folder}", f"--model_dir={run}", f"--model_fn={EXAMPLE}"])
        == 0
    )
    assert "from step 30" in capsys.readouterr().err
    whole = api.train(image_folder, tmp_path / "whole", model_fn=model_fn, **options)
    first, second = (
        tf.train.load_checkpoint(f"{own}/checkpoints/60/model.ckpt")
        for own in (run, whole.model_dir)
    )
    keys = [
        sorted(k for k in own.get_variable_to_shape_map() if "network/" in k)
        for own in (first, second)
    ]
    for one, other in zip(*keys, strict=True):
        np.testing.assert_array_equal(first.get_tensor(one), second.get_tensor(other))

    floors = {"min_metrics": {"accuracy": 1}, "min_images": 9}
    assert api.validate(run, image_folder, config=Config(), **floors).passed
    target = {"decision.target_recall": 0.5, "decision.positive": "red"}
    small = api.export(run, tmp_path / "m.tflite", config=Config(), settings=target)
    (row,) = api.predict(small.path, image_folder / "test/blue/0.png", config=Config())
    assert row.class_name == "blue" and row.unknown is not None and small.rate_targets
    with pytest.raises(InputError, match="model_fn of its own"):
        api.explain(run, image_folder / "val", tmp_path / "maps", config=Config())


def test_a_wrong_spec_or_setting_is_named(image_folder, tmp_path):
    def without_logits(features, labels, mode, params):
        spec = model_fn(features, labels, mode, params)
        return spec if mode == "train" else EstimatorSpec(mode, {"x": tf.zeros(1)}, tf.zeros(()))

    for name, settings, words in (
        ("a", {"train.max_steps": 1}, r"must give predictions=\{'logits'.*\[images, 3\]"),
        ("b", {"model.network": "resnet18"}, "model.network is for our own model_fn"),
    ):
        with pytest.raises(InputError, match=words):
            api.train(
                image_folder, tmp_path / name, model_fn=without_logits, settings=QUICK | settings
            )
