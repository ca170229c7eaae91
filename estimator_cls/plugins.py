"""Finds, imports and calls a user's code, and reports its failures by file and line."""

import contextlib
import functools
import hashlib
import importlib
import importlib.util
import inspect
import site
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from easydict import EasyDict

from estimator_cls.config import PluginsConfig
from estimator_cls.errors import InputError, RunError, did_you_mean, one_line
from estimator_cls.support.outputs import reading

__all__ = [
    "accepts",
    "build_plugin",
    "call_plugin",
    "call_with",
    "import_root",
    "load_plugin",
    "plugin_errors",
    "plugin_file",
    "reference_to",
]

_PACKAGE = Path(__file__).absolute().parent
# Where the loaded plug-ins' own imports are found.
_roots: set[Path] = set()
# The functions that a Python caller has handed over, and what stands for their file in a config.
_given: dict[str, Callable[..., object]] = {}
_IN_PYTHON = "python"


def reference_to(function: Callable[..., object]) -> str:
    """Give a function a name that a config can hold, and that lasts as long as this process."""
    name = getattr(function, "__name__", "")
    if not name.isidentifier():
        name = "function"
    _given[name] = function
    return f"{_IN_PYTHON}:{name}"


def _is_installed(file: Path) -> bool:
    homes = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return any(file.is_relative_to(home) for home in [*homes, str(_PACKAGE)])


def plugin_file(place: str) -> Path | None:
    """The user's file behind the part before the colon. None for an installed package."""
    if place.endswith(".py"):
        return Path(place).expanduser().absolute()
    if place == _IN_PYTHON:
        return None
    first, *rest = place.split(".")
    spec = importlib.util.find_spec(first)
    homes = [Path.cwd()]
    if spec and spec.origin:
        if not spec.has_location or _is_installed(Path(spec.origin)):
            return None
        homes.append(import_root(Path(spec.origin)))
    for home in homes:
        base = home.joinpath(first, *rest)
        for file in (base / "__init__.py", base.with_suffix(".py")):
            if file.is_file():
                return file
    return None


def import_root(file: Path) -> Path:
    """The folder that a file's absolute imports start from: the one above its package."""
    return next(folder for folder in file.parents if not (folder / "__init__.py").is_file())


def _execute(name: str, file: Path) -> ModuleType:
    reading("the plug-in", file)
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _enter(root: Path) -> None:
    """Make `root` importable, and forget other runs' helper modules of the same names."""
    for name, module in list(sys.modules.items()):
        top, file = name.partition(".")[0], vars(module).get("__file__") if module else None
        if not file or Path(file).is_relative_to(root) or not _is_users(Path(file)):
            continue
        if (root / f"{top}.py").exists() or (root / top / "__init__.py").exists():
            del sys.modules[name]
    earlier = [at for at, entry in enumerate(sys.path) if Path(entry) in _roots]
    sys.path.insert(min(earlier, default=len(sys.path)), str(root))
    _roots.add(root)
    importlib.invalidate_caches()


@functools.cache
def _import_file(file: Path, digest: str) -> ModuleType:
    root = import_root(file)
    _enter(root)
    parts = [part for part in file.relative_to(root).with_suffix("").parts if part != "__init__"]
    if file.parent == root:  # Under its own name, an `optimizer.py` might hide something else.
        return _execute(f"plugin_{file.stem}_{digest[:8]}", file)
    if parts[0] not in sys.modules:
        _execute(parts[0], root / parts[0] / "__init__.py")
    return importlib.import_module(".".join(parts))


def load_plugin(reference: str) -> Callable[..., object]:
    """Import and return the function or class that `file.py:name` or `module:name` names."""
    place, _, name = reference.rpartition(":")
    if place == _IN_PYTHON:
        if name not in _given:
            raise InputError(
                f"This run's {name} was given as a Python function, which this process does not "
                "have. Pass it to api.train again first, or use one of the run's exports."
            )
        return _given[name]
    if file := plugin_file(place):
        if not file.is_file():
            raise InputError(
                f"The plug-in {reference}: there is no file {file}. Give its path from the config "
                "file's folder or the current one."
            )
        with plugin_errors(InputError):
            module = _import_file(file, hashlib.sha256(file.read_bytes()).hexdigest())
    else:
        try:
            module = importlib.import_module(place)
        except ImportError as error:
            raise InputError(
                f"The plug-in {reference}: {error}. Install it, or name a file as file.py:{name}."
            ) from error
    found = getattr(module, name, None)
    if not callable(found):
        names = [key for key, value in vars(module).items() if callable(value)]
        raise InputError(
            f"The plug-in {place} has no function or class called {name}."
            f"{did_you_mean(name, names)}"
        )
    return cast(Callable[..., object], found)


def _is_users(file: Path) -> bool:
    return any(file.is_relative_to(root) for root in _roots) and not _is_installed(file)


@contextlib.contextmanager
def plugin_errors(kind: type[Exception] = RunError) -> Iterator[None]:
    """Turn an exception that passed through a plug-in into `kind`, with its file and line."""
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:
        places = [(f.filename, f.lineno) for f in traceback.extract_tb(error.__traceback__)]
        reason = one_line(error, 500)
        if isinstance(error, SyntaxError) and error.filename:
            places.append((error.filename, error.lineno))
            reason = error.msg
        theirs = [place for place in places if _is_users(Path(place[0]))]
        if not theirs:
            raise
        file, line = theirs[-1]
        raise kind(
            f"The plug-in failed at {file}, line {line}: {type(error).__name__}: "
            f"{reason.rstrip('.')}. Correct it there, and run again."
        ) from error


def accepts(function: Callable[..., object], name: str) -> bool:
    """Whether a function has a parameter called `name`."""
    return name in inspect.signature(function).parameters


def _arguments(
    function: Callable[..., object], offered: dict[str, object], title: str, kind: type[Exception]
) -> dict[str, object]:
    parameters = inspect.signature(function).parameters
    for name, parameter in parameters.items():
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if name not in offered and parameter.default is parameter.empty and not variadic:
            raise kind(
                f"{title} takes an argument {name!r}, but is called with any of these: "
                f"{', '.join(offered)}."
            )
    return {name: value for name, value in offered.items() if name in parameters}


def call_with(function: Callable[..., object], **offered: object) -> object:
    """Call a `model_fn` or an `input_fn` with those of the `offered` arguments that it names."""
    title = getattr(function, "__name__", "The function")
    return function(**_arguments(function, offered, title, TypeError))


def call_plugin(
    reference: str,
    options: Mapping[str, object],
    function: Callable[..., object] | None = None,
    **offered: object,
) -> Any:
    """Call a plug-in, or a `function` of it, with just the arguments that it names."""
    function, offered["options"] = function or load_plugin(reference), EasyDict(options)
    return function(**_arguments(function, offered, f"The plug-in {reference}", InputError))


def build_plugin(reference: str, kind: type, plugins: PluginsConfig, /, **offered: Any) -> Any:
    """Call a plug-in that makes an instance of `kind`, and refuse anything else."""
    made = call_plugin(reference, plugins.options, **offered)
    if not isinstance(made, kind):
        raise InputError(
            f"{reference} gave a {type(made).__name__}. Name a subclass of {kind.__name__}, or a "
            "function that returns one."
        )
    return made
