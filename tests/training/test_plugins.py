import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

from estimator_cls import api, train, validate
from estimator_cls.config import Config, load_config, save_config
from estimator_cls.errors import InputError
from estimator_cls.models.saved_run import open_run
from estimator_cls.plugins import load_plugin, plugin_errors
from estimator_cls.training.data_source import load_index
from estimator_cls.training.model_files import with_copies

EXAMPLES = Path(__file__).parents[2] / "examples"
EXTRAS = """
from estimator_cls import Exporter, SessionRunHook
from words import NOTE

class Counter(SessionRunHook):
    def __init__(self, options):
        self.filters = options.filters

    def after_run(self, run_context, run_values):
        (run_context.model_dir / "counted").write_text(f"{run_context.step} {self.filters!r}")

class Notes(Exporter):
    def __init__(self):
        super().__init__("notes")

    def export(self, estimator, export_path, checkpoint_path, eval_result, is_the_final_export):
        export_path.mkdir(parents=True, exist_ok=True)
        (export_path / "note").write_text(f"{NOTE} {eval_result['global_step']}")
"""


@pytest.mark.slow
def test_the_example_trains_and_outlives_its_files(tmp_path, capsys):
    code = shutil.copytree(EXAMPLES / "plugins", tmp_path / "code")
    (code / "extras.py").write_text(EXTRAS)
    (code / "words.py").write_text("NOTE = 'at step'")
    settings = [
        "plugins.options.images_per_class=10",
        "plugins.options.filters=4",
        f"plugins.hooks={code}/extras.py:Counter",
        f"plugins.exporters={code}/extras.py:Notes",
        "export.exporters=best",
        "train.eval_train_examples=5",
    ]
    run = tmp_path / "run"
    flags = [f"--config={code}/config.yaml", *(f"--set={setting}" for setting in settings)]
    flags += [f"--model_dir={run}", "--eval_every_steps=2"]
    assert train.main([*flags, "--max_steps=6"]) == 0
    assert (run / "counted").read_text() == "6 4"
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert {row["split"] for row in rows} == {"train", "val", "train_eval"}
    assert all("margin" in row for row in rows)
    best = max((row for row in rows if row["split"] == "val"), key=lambda row: row["margin"])
    assert json.loads((run / "summary.json").read_text())["best"]["step"] == best["step"]
    assert capsys.readouterr().err.count("Preparing the data") == 1

    (code / "words.py").write_text("NOTE = 'changed'")
    (code / "objective.py").write_text("raise SystemExit")
    assert train.main([*flags, "--max_steps=8"]) == 0
    messages = capsys.readouterr().err
    assert "objective.py has changed" in messages
    assert "Preparing the data" not in messages
    assert (run / "export/notes/note").read_text() == "at step 8"

    shutil.rmtree(code)
    moved = run.rename(tmp_path / "moved")
    saved = open_run(moved)
    assert len(load_index(saved.config).select("all")) == 30
    with saved.restored() as (classifier, *_):
        assert classifier.shape_at(classifier.full_depth) == (16,)

    for file in moved.glob("model_files/plugins/*.py"):  # Reading an export runs none of them.
        file.write_text("raise SystemExit")
    assert validate.main(["--model", str(moved), "--waive=no_better_than_guessing"]) == 0


def test_a_package_is_copied_with_what_it_imports(tmp_path, monkeypatch):
    files = {
        "mine/__init__.py": "",
        "mine/losses.py": "from . import scale\nimport shared\nvalue = lambda: scale.K * shared.K",
        "mine/scale.py": "K = 2",
        "mine/unused.py": "",
        "shared.py": "K = 3",
    }
    for name, text in files.items():
        (file := tmp_path / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    monkeypatch.chdir(tmp_path / "code")
    assert load_plugin("mine.losses:value")() == 6
    names = {"plugins.objective": "mine.losses:value", "plugins.optimizer": "keras.optimizers:Lamb"}
    run = tmp_path / "run"
    save_config(with_copies(load_config(overrides=names), run / "model_files"), run / "config.yaml")
    copies = run / "model_files/plugins"
    assert {str(f.relative_to(copies)) for f in copies.rglob("*.py")} == set(files) - {
        "mine/unused.py"
    }

    monkeypatch.chdir(tmp_path)
    (copies / "shared.py").write_text("K = 50")
    plugins = load_config(run / "config.yaml").plugins
    assert load_plugin(plugins.objective)() == 100
    assert load_plugin(plugins.optimizer) is keras.optimizers.Lamb


def test_options_get_their_types_and_keep_them(tmp_path):
    text = "plugins: {options: {a: 2, b: 1e-3, c: true, d: 007, e: [1, x], f: NaN, g: {h: 3}}}"
    (file := tmp_path / "config.yaml").write_text(text)
    config = load_config(file, ["plugins.options.a=5"])
    expected = {"a": 5, "b": 0.001, "c": True, "d": "007", "e": [1, "x"], "f": "NaN", "g": {"h": 3}}
    assert config.plugins.options == expected
    save_config(config, file)
    assert load_config(file).plugins.options == expected


def test_an_input_can_yield_pixels_and_several_labels(tmp_path):
    (file := tmp_path / "source.py").write_text(
        "import numpy as np\n"
        "def examples():\n"
        "    for n in range(12):\n"
        "        labels = [['a, b'], ['007', 'a, b'], []][n % 3]\n"
        "        split = 'val' if n > 8 else 'train'\n"
        "        yield {'image': np.full((8, 8), n, 'uint8'), 'labels': labels, 'split': split}\n"
    )
    index = load_index(load_config(overrides={"plugins.input": f"{file}:examples"}))
    assert index.multi_label
    assert sorted(e.label_names for e in index.splits["val"]) == [(), ("007", "a, b"), ("a, b",)]


GROUPED = "keras.Sequential([keras.Input(input_shape), keras.layers.Conv2D(6, 1, groups=3)])"
TOPPED = "keras.Sequential([keras.Input(input_shape), keras.layers.Dense(3, 'softmax')])"


@pytest.mark.parametrize(
    ("key", "code", "message"),
    [
        ("objective", "def make(:", r"own.py, line 2: SyntaxError"),
        ("objective", "import absent_package", r"own.py, line 2: ModuleNotFoundError"),
        ("objective", "def maker(): ...", "no function or class called make. Did you mean maker"),
        ("objective", "def make(labels): ...", "takes an argument 'labels'.*logits, targets"),
        ("objective", "def make(logits):\n  return logits[9, 9, 9]", r"own.py, line 3: "),
        ("objective", "def make(logits): return logits", r"a loss of shape \(2, 3\)"),
        ("objective", "def make(logits): return logits[:, 0], {'loss': logits}", "metric 'loss'"),
        ("optimizer", "def make(): return 'adam'", "gave a str. Name a subclass of Optimizer"),
        ("architecture", "def make(): ...", "gave a NoneType. Return a keras.Model"),
        ("architecture", f"def make(input_shape): return {GROUPED}", "needs XLA"),
        ("architecture", f"def make(input_shape): return {TOPPED}", "ends in the softmax layer"),
    ],
)
def test_a_broken_plug_in_is_named_before_any_step(bench, tmp_path, key, code, message):
    (file := tmp_path / "own.py").write_text(f"import keras\n{code}\n")
    with pytest.raises(InputError, match=message), plugin_errors(InputError):
        bench({f"plugins.{key}": f"{file}:make"}).train(1)
    assert not list(tmp_path.glob("bench*/checkpoints/[0-9]*"))


class Shift(keras.layers.Layer):
    def call(self, x):
        return x / 128 - 1


@pytest.mark.slow
def test_any_keras_model_can_be_given(image_folder, tmp_path):
    layers = [keras.Input((12, 16, 3)), Shift(), keras.layers.Conv2D(4, 3, kernel_regularizer="l2")]
    model = keras.Sequential([*layers, keras.layers.Flatten()])
    before = model.get_weights()
    settings = {"train.max_steps": 20, "train.learning_rate": 0.01, "export.exporters": "best"}
    result = api.train(image_folder, tmp_path, config=Config(), settings=settings, network=model)
    assert result.summary["test"]["accuracy"] == 1
    assert "regularization_loss" in (tmp_path / "metrics.jsonl").read_text()
    assert (
        load_config(tmp_path / "config.yaml").model.network
        == f"{tmp_path}/model_files/network.keras"
    )
    np.testing.assert_equal(model.get_weights(), before)
