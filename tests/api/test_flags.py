"""A command takes its flags from its function's signature and docstring."""

import importlib
from collections.abc import Sequence
from pathlib import Path

import pytest

from estimator_cls import __main__, api
from estimator_cls.cli import Command
from estimator_cls.config import Config
from estimator_cls.errors import InputError


def polish(
    model: str | Path,
    *,
    passes: int = 2,
    grit: float | None = None,
    rinse: bool = True,
    sizes: int | Sequence[int] | None = None,
    class_name: str | None = None,
    config: Config | None = None,
):
    """Polish a model.

    Args:
        model: A run folder. In Python, also a loaded model.
        passes: How often to go over
            the `model`.
        grit: How coarse, such as "0.5".
        rinse: Rinse it afterwards.
        sizes: The sizes to try.
        class_name: The class to polish.
        config: As for `train`.
    """


@pytest.fixture
def command():
    command = Command("polish", "Polishes.")
    command.flags_from(polish, renamed={"class_name": "class"})
    command.config_sources()
    return command


def test_flags_have_the_parameters_types_and_defaults(command, capsys):
    calls = []
    main = command.entry_point(lambda: calls.append(command.options_for(polish)))
    assert main(["--model=a"]) == 0
    given = ["--passes=3", "--grit=1.5", "--norinse", "--sizes=1,2", "--class=007"]
    assert main(["--model=b", *given, "--set=train.seed=4"]) == 0
    assert [call.pop("config").train.seed for call in calls] == [0, 4]
    assert calls == [
        {"model": "a", "passes": 2, "grit": None, "rinse": True, "sizes": None, "class_name": None},
        {
            "model": "b",
            "passes": 3,
            "grit": 1.5,
            "rinse": False,
            "sizes": [1, 2],
            "class_name": "007",
        },
    ]
    for flags, words in [
        ([], "Give --model. A run folder."),
        (["--model=a", "--passes=1.5"], "--passes"),
        (["--model=a", "--sizes=big"], "--sizes takes whole numbers"),
    ]:
        assert main(flags) == 2 and words in capsys.readouterr().err


def test_help_is_the_docstring_in_the_words_of_the_command_line(command):
    assert command.flag_help().items() >= {
        ("model", "A run folder."),
        ("passes", "How often to go over the --model. Default: 2."),
        ("grit", "How coarse, such as 0.5."),
        ("rinse", "Rinse it afterwards. --norinse turns that off. Default: True."),
        ("sizes", "The sizes to try. Put commas between several."),
    }


@pytest.mark.parametrize("name", __main__._COMMANDS)
def test_every_flag_is_described(name):
    flags = importlib.import_module(f"estimator_cls.{name}")._command.flags
    # absl has its own words for a flag without help, in brackets.
    assert [flag for flag in flags if flags[flag].help.startswith(("(", " "))] == []


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("validate", "tolerance", -1.0),
        ("validate", "max_regression", float("nan")),
        ("validate", "min_images", -1),
        ("preview", "count", 1001),
        ("sample_photos", "count", 0),
        ("sample_photos", "seed", -1),
    ],
)
def test_a_number_out_of_range_is_refused_by_the_function_and_the_command(
    name, option, value, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    options = {option: value} | ({"model": "run"} if name == "validate" else {})
    with pytest.raises(InputError, match=f"{option} is {value}. Give a number from"):
        getattr(api, name)(**options)
    assert __main__.main([name, *(f"--{key}={item}" for key, item in options.items())]) == 2
    assert "Give a number from" in capsys.readouterr().err and not list(tmp_path.iterdir())
