"""A run's own copies of the user's plug-ins and model file, which outlive the originals."""

import ast
import contextlib
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

from estimator_cls.config import Config, load_config
from estimator_cls.config.loading import Settings, flatten
from estimator_cls.config.plugins import PLUGIN_KEYS, with_locations
from estimator_cls.errors import InputError
from estimator_cls.plugins import import_root, plugin_file
from estimator_cls.support import atomic

__all__ = ["as_network_name", "with_copies", "without_originals"]

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def as_network_name(network: object) -> Iterator[str]:
    """Yield a value for `model.network`. A `keras.Model` is saved to a temporary file for that."""
    if isinstance(network, str | Path):
        yield str(network)
        return
    import keras

    from estimator_cls.compat.keras_internals import sublayers

    if not isinstance(network, keras.Model):
        raise InputError(f"network is a {type(network).__name__}. Give a name or a keras.Model.")
    kinds = {type(layer) for layer in sublayers(network)}
    custom = {kind.__name__: kind for kind in kinds if not kind.__module__.startswith("keras")}
    with tempfile.TemporaryDirectory() as folder, keras.saving.custom_object_scope(custom):
        file = f"{folder}/network.keras"
        network.save(file)
        yield file


def _imported_files(file: Path, root: Path) -> Iterator[Path]:
    """What `file` may import from under `root`, with the packages on the way there."""
    targets = [file.with_suffix("")]
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            targets += [root.joinpath(*alias.name.split(".")) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            home = file.parents[node.level - 1] if node.level else root
            base = home.joinpath(*(node.module or "").split("."))
            targets += [base, *(base / alias.name for alias in node.names)]
    for target in targets:
        if target.is_relative_to(root) and not target.is_relative_to(root / "estimator_cls"):
            packages = [p for p in (target, *target.parents) if root in p.parents]
            found = [Path(f"{target}.py"), *(package / "__init__.py" for package in packages)]
            yield from filter(Path.is_file, found)


def _with_its_imports(file: Path, root: Path) -> set[Path]:
    found, waiting = set(), [file]
    while waiting:
        current = waiting.pop()
        if current not in found:
            found.add(current)
            waiting += _imported_files(current, root)
    return found


def with_copies(config: Config, model_files: Path) -> Config:
    """Copy what `config` names into `model_files`, and give a config that names the copies."""
    model_files = model_files.absolute()
    homes: dict[Path, Path] = {}

    def copied(place: str) -> str:
        file = plugin_file(place)
        if file is None or file.is_relative_to(model_files):
            return place
        root = import_root(file)
        home = homes.setdefault(root, model_files / f"plugins{len(homes) + 1 if homes else ''}")
        for source in _with_its_imports(file, root):
            atomic.write_bytes(home / source.relative_to(root), source.read_bytes())
        return str(home / file.relative_to(root))

    settings = flatten(config)
    changed = {key: with_locations(settings[key], copied) for key in PLUGIN_KEYS}
    network = Path(config.model.network or "")
    if network.suffix == ".keras" and not network.is_relative_to(model_files):
        atomic.write_bytes(model_files / network.name, network.read_bytes())
        changed["model.network"] = str(model_files / network.name)
    return load_config(overrides=changed, base=config)


def without_originals(stated: Settings, saved: Settings) -> Settings:
    """Drop the `stated` settings that name files which the resumed run has already copied."""

    def stem(place: str) -> str:
        file = Path(place if place.endswith(".py") else place.replace(".", "/"))
        return file.parent.name if file.stem == "__init__" else file.stem

    kept = dict(stated)
    for key in stated.keys() & PLUGIN_KEYS:
        if with_locations(stated[key], stem) == with_locations(saved[key], stem):
            listed = [v if isinstance(v, tuple) else (v,) for v in (kept.pop(key), saved[key])]
            for original, copy in zip(*listed, strict=True):
                _warn_if_changed(*(plugin_file(r.rpartition(":")[0]) for r in (original, copy)))
    network = Path(stated.get("model.network", ""))
    if network.suffix == ".keras" and network.name == Path(saved["model.network"] or "").name:
        del kept["model.network"]
    return kept


def _warn_if_changed(original: Path | None, copy: Path | None) -> None:
    if not (original and copy and original.is_file() and copy.is_file()):
        return
    if original.read_bytes() != copy.read_bytes():
        _log.warning("%s has changed. The run goes on with its own copy, %s.", original, copy)
