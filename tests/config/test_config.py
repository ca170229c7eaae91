import codecs
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from estimator_cls.cli import Command
from estimator_cls.config import Config, SessionConfig, TrainConfig, load_config, save_config
from estimator_cls.config.loading import changed_in, keys_in
from estimator_cls.config.parsing import parse_value
from estimator_cls.config.scopes import Scope
from estimator_cls.errors import InputError

ROOT = Path(__file__).parents[2]
TEXT = (
    "train:\n  epochs: 3\n  learning_rate: 1e-3\ndata:\n  class_names: [007, no, \u00e9t\u00e9]\n"
)


def loaded(tmp_path, content):
    path = tmp_path / "config.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(path)


def test_later_sources_win(tmp_path):
    path = tmp_path / "config.json"
    path.write_text('{"train": {"epochs": 1, "seed": 1, "patience": 1}}')
    train = load_config(path, ["train.seed=2", "train.patience=2"], {"train.patience": "3"}).train
    assert (train.epochs, train.seed, train.patience) == (1, 2, 3)


def test_later_epochs_replace_earlier_max_steps():
    assert load_config(None, ["train.max_steps=9"], {"train.epochs": 2}).train.max_steps is None
    assert load_config(None, [], {"train.max_steps": 9, "train.epochs": 2}).train.max_steps == 9


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("  ", "\t"),
        TEXT.replace("  ", "\u00a0\u00a0"),
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-be"),
    ],
)
def test_files_as_editors_save_them(tmp_path, content):
    config = loaded(tmp_path, content)
    assert (config.train.epochs, config.train.learning_rate) == (3, 0.001)
    assert config.data.class_names == ("007", "no", "\u00e9t\u00e9")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("train: {epoch: 3}", "unknown key train.epoch. Did you mean train.epochs?"),
        ("epochs: 3", "Did you mean train.epochs?"),
        ("trian: {epochs: 3}", "Did you mean train?"),
        ("train: {epochs: many}", "train.epochs cannot be 'many'"),
        ("train: {batch_size: 0}", "train.batch_size cannot be '0'"),
        ("train: {learning_rate: .nan}", "train.learning_rate cannot be"),
        ("train: 3", "train is a section"),
        ("train: {seed: 1}\ntrain: {epochs: 2}", "train appears twice"),
        ("train:\n  seed: [1\n", "line 3"),
        ("- 1", "must hold sections"),
        ("format_version: 3", "Upgrade"),
        ("model: {image_size: 1x2x3}", "model.image_size cannot be"),
        (b"data: {path: \xe9}", "Save it as UTF-8"),
    ],
)
def test_errors_name_the_file_and_the_key(tmp_path, content, message):
    with pytest.raises(InputError) as caught:
        loaded(tmp_path, content)
    assert message in str(caught.value)
    assert "config.yaml" in str(caught.value)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    st.lists(st.sampled_from([*"\n :-[]{},&*!?'\"#1\0", "train", "seed", "gpu", "session", "<<"]))
)
def test_any_text_gives_a_config_or_a_clear_error(tmp_path_factory, pieces):
    try:
        assert isinstance(loaded(tmp_path_factory.getbasetemp(), "".join(pieces)), Config)
    except InputError as error:
        assert "config.yaml" in str(error)


def test_a_saved_config_loads_the_same(tmp_path):
    assignments = [
        "data.class_names=['null', '007', 'a, b', ' c']",
        "data.class_weights={'007': 2}",
        "model.image_size=32x48",
        "session.gpu=none",
        "train.learning_rate=1e-7",
        f"data.path={tmp_path}/a: #b",
    ]
    config = load_config(None, assignments)
    save_config(config, tmp_path / "saved.yaml")
    assert load_config(tmp_path / "saved.yaml").model_dump() == config.model_dump()
    assert config.model.image_size == (32, 48)


@pytest.mark.parametrize(
    ("given", "gpu"), [(0, "0"), ("0, 1", "0,1"), ([1, 0], "1,0"), ("ALL", "all")]
)
def test_gpu_spellings(given, gpu):
    assert SessionConfig(gpu=given).gpu == gpu


def test_the_process_wide_instances_are_validated_and_shared():
    TrainConfig.get_default().epochs = 7
    assert Config.get_default().train.epochs == 7
    assert load_config().train.epochs is None
    with pytest.raises(ValueError, match="greater than 0"):
        TrainConfig.get_default().epochs = -1


@pytest.mark.parametrize(
    ("key", "most"),
    [
        ("train.batch_size", 2**20),
        ("train.accumulation_steps", 4096),
        ("train.epochs", 10**9),
        ("train.max_steps", 2**63 - 1),
        ("data.threads", 4096),
        ("data.prefetch", 4096),
        ("session.intra_op_threads", 4096),
        ("session.inter_op_threads", 4096),
        ("session.logical_cpus", 4096),
        ("model.wildcat.maps", 4096),
    ],
)
def test_the_limit_on_a_number(key, most):
    load_config(assignments=[f"{key}={most}"])
    with pytest.raises(InputError, match=f"{key} cannot be"):
        load_config(assignments=[f"{key}={most + 1}"])


def test_anchors_may_repeat_values_but_not_without_end(tmp_path):
    (file := tmp_path / "c.yaml").write_text("train: {epochs: &n 3, patience: *n}")
    assert load_config(file).train.patience == 3
    doubling = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
    for text in ("data: {class_names: &a [*a]}", "plugins: {options: &a {k: *a}}", doubling):
        file.write_text(text)
        with pytest.raises(InputError, match="refers to itself"):
            load_config(file)
    with pytest.raises(InputError, match="refers to itself"):
        load_config(assignments=["plugins.options=[&a [*a]]"])
    assert parse_value("[" * 100 + "]" * 100)
    with pytest.raises(InputError, match="100 levels"):
        parse_value("[" * 101 + "]" * 101)


def test_the_size_of_a_config_file(tmp_path):
    (file := tmp_path / "c.json").write_text("{}".ljust(16 * 2**20))
    load_config(file)
    file.write_text("{}".ljust(16 * 2**20 + 1))
    with pytest.raises(InputError, match="over 16 MiB"):
        load_config(file)


def test_the_words_of_trainable_are_read_in_any_case():
    assert load_config(assignments=["train.trainable=All"]).train.trainable == ("all",)
    assert load_config(assignments=["train.trainable=Block"]).train.trainable == ("Block",)


def test_the_number_of_values_in_yaml():
    def values(count):
        rows, rest = divmod(count - 1000, 1000)
        return f"[&a [{'x,' * 999}], {'*a,' * rows} {'x,' * rest}]"

    assert len(parse_value(values(1_000_000))) == 1000
    with pytest.raises(InputError, match="over 1,000,000 values"):
        parse_value(values(1_000_001))


def test_the_largest_number_in_a_flag(capsys):
    command = Command("count", "Counts.")
    command.flag("count", int, 0, "How far.")
    main = command.entry_point(lambda: print(command.flags.count))
    assert main([f"--count={2**63 - 1}"]) == 0 and main([f"--count={2**63}"]) == 2
    assert capsys.readouterr().out == f"{2**63 - 1}\n"


def test_a_sections_scope_holds_for_its_settings_unless_they_are_outside_it():
    assert {"model.wildcat.k", "train.optimizer.name"} <= keys_in(Scope.FIXED)
    assert "train.optimizer.momentum" in keys_in(Scope.TUNING) - keys_in(Scope.FIXED)
    assert "session.deterministic" in keys_in(Scope.PER_HOST) - keys_in(Scope.MACHINE)
    assert "data.augment.hue" in keys_in(Scope.TASK) - keys_in(Scope.DATA_SOURCE)


def test_only_a_value_other_than_the_default_counts_as_changed():
    config = load_config(None, ["train.accumulation_steps=1", "train.weight_decay=0"])
    assert changed_in(config, Scope.TUNING) == {"train.weight_decay": 0}
