"""`train --teacher`: a recipe under the same loop, with the same resume and exporters."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps

from estimator_cls import SessionRunHook, api
from estimator_cls.config import Config
from estimator_cls.errors import InputError
from estimator_cls.models.distillation import teacher_targets
from estimator_cls.runs.folder import RunFolder
from estimator_cls.tasks import SINGLE_LABEL
from tests.classifiers import fit_run

STUDENT = {"model.network": "small_cnn", "model.image_size": 16, "export.exporters": "best"}
STUDENT |= {"train.max_steps": 12, "train.batch_size": 12, "train.save_checkpoints_steps": 4}


@pytest.fixture
def distil(trained_run, tmp_path):
    def run(name="student", data=None, hooks=(), exports=True, **train_keys):
        settings = STUDENT | {"train.teacher": trained_run}
        settings |= {f"train.{key}": value for key, value in train_keys.items()}
        if not exports:
            return fit_run(data, tmp_path / name, settings, hooks)
        return api.train(data, tmp_path / name, config=Config(), settings=settings, hooks=hooks)

    return run


@pytest.fixture
def unlabelled(image_folder, tmp_path):
    """Nine new images, and a copy of a test image."""
    (folder := tmp_path / "unlabelled").mkdir()
    for number, file in enumerate(sorted(image_folder.glob("train/*/[024].png"))):
        with Image.open(file) as image:
            ImageOps.flip(image).save(folder / f"{number}.png")
    shutil.copy(image_folder / "test/red/0.png", folder / "copy.png")
    return folder


@pytest.mark.slow
def test_an_interrupted_student_resumes_to_the_same_weights(distil, unlabelled, weights):
    class Interrupting(SessionRunHook):
        def after_run(self, run_context, run_values):
            if run_context.step == 6:
                raise KeyboardInterrupt

    whole = distil("whole", unlabelled=unlabelled)
    with pytest.raises(KeyboardInterrupt):
        distil(hooks=[Interrupting()], unlabelled=unlabelled)
    resumed = weights(distil(unlabelled=unlabelled, exports=False))
    for name, value in weights(whole.model_dir).items():
        np.testing.assert_array_equal(resumed[name], value)

    run = RunFolder(whole.model_dir)
    assert whole.summary["examples"] == {"train": 36, "val": 9, "test": 9}
    logged = [json.loads(line) for line in run.metrics_file.read_text().splitlines()]
    assert any(row.get("distillation_loss") and row.get("embedding_loss") for row in logged)
    with np.load(run.teacher_file) as stored:  # The test image's copy is not among them.
        assert stored["decided"][36:].argmax(axis=1).tolist() == [0] * 3 + [1] * 3 + [2] * 3


def test_a_teacher_of_other_classes_is_refused(distil, image_folder, tmp_path):
    shutil.copytree(image_folder, tmp_path / "two", ignore=shutil.ignore_patterns("green"))
    with pytest.raises(InputError, match="has the classes 'green'"):
        distil(data=tmp_path / "two")


@pytest.mark.parametrize(
    "keys, words",
    [
        ({"folds": 2}, "Drop --folds"),
        ({"trainable": "head"}, "Drop --trainable"),
        ({"teacher": "nowhere"}, "does not exist"),
        ({"teacher": None, "unlabelled": "."}, "needs a --teacher"),
    ],
)
def test_what_cannot_be_taught_is_refused(distil, keys, words):
    with pytest.raises(InputError, match=words):
        distil(**keys)


def test_the_targets_keep_the_teachers_distances_at_one_scale():
    random = np.random.default_rng(0)
    embeddings = 50 * random.normal(size=(40, 8)) + 7
    targets = teacher_targets(random.normal(size=(40, 3)), embeddings, SINGLE_LABEL)
    np.testing.assert_allclose(targets[:, :3].sum(axis=1), 1, rtol=1e-5)
    assert targets[:, 3:].var(axis=0).sum() == pytest.approx(1, 1e-4)
    ours, theirs = (
        np.linalg.norm(own[1:] - own[0], axis=1) for own in (targets[:, 3:], embeddings)
    )
    np.testing.assert_allclose(ours / theirs, ours[0] / theirs[0], rtol=1e-4)
