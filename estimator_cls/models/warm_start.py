"""Gives a new classifier the variables that fit from another model, and says which those were."""

import itertools
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from estimator_cls.config.warm_start import WarmStartConfig
from estimator_cls.errors import InputError
from estimator_cls.models.averages import MovingAverages
from estimator_cls.models.classifier import Classifier
from estimator_cls.models.weight_files import Weights, read_weights
from estimator_cls.support.urls import local

__all__ = ["warm_start", "warm_start_averages"]

_log = logging.getLogger(__name__)
# What TF-Slim and Keras 2 call a variable of Keras 3.
_OTHER_NAMES = {"kernel": ("weights", "depthwise_weights", "depthwise_kernel"), "bias": ("biases",)}


@dataclass(frozen=True)
class _Match:
    name: str
    # The name there, if the variable is restored.
    source: str | None
    why_skipped: str = ""


def _mapped(name: str, name_map: Mapping[str, str]) -> str:
    """Rename a variable by the longest scope of the map that it lies in."""
    for ours in sorted(name_map, key=len, reverse=True):
        pattern = "([^/]*)".join(map(re.escape, ours.rstrip("/").split("*")))
        if found := re.match(pattern + "(?=/|$)", name):
            pieces = name_map[ours].rstrip("/").split("*")
            stars = [*found.groups()[: len(pieces) - 1], name[found.end() :]]
            return "".join(piece + star for piece, star in zip(pieces, stars, strict=True))
    return name


def _matches(
    classifier: Classifier, source: Weights, settings: WarmStartConfig, class_names: Sequence[str]
) -> list[_Match]:
    weights = classifier.named_weights()
    for prefix in settings.exclude:
        classifier.check_prefix(prefix, "train.warm_start.exclude")
    positions = classifier.positions_in_layers()
    matches = []
    for name, variable in weights.items():
        there = _mapped(name, settings.name_map)
        scope, _, leaf = there.rpartition("/")
        leaves = (*_OTHER_NAMES.get(leaf, ()), positions[id(variable)])
        candidates = [there, *(f"{scope}/{other}" for other in leaves)]
        found = next((candidate for candidate in candidates if candidate in source.values), None)
        if name.startswith(settings.exclude):
            why = "excluded"
        elif name.startswith("head/") and source.class_names not in (None, list(class_names)):
            why = "the classes differ"
        elif found is None:
            why = "not there" + (f" as {scope}" if there != name else "")
        elif np.shape(source.values[found]) != tuple(variable.shape):
            why = f"shape {list(np.shape(source.values[found]))} there, {list(variable.shape)} here"
        else:
            why = ""
        matches.append(_Match(name, None if why else found, why))
    return matches


def _table(matches: Sequence[_Match]) -> str:
    rows = [("Result", "Variables", "Layers", "Why")]
    for why, group in itertools.groupby(matches, lambda match: match.why_skipped):
        scopes = [match.name.rpartition("/")[0] for match in group]
        layers = scopes[0] if scopes[0] == scopes[-1] else f"{scopes[0]} to {scopes[-1]}"
        rows.append(("skipped" if why else "restored", str(len(scopes)), layers, why))
    width = max(len(row[2]) for row in rows)
    return "\n".join(f"  {a:8}  {b:>9}  {c:{width}}  {d}".rstrip() for a, b, c, d in rows)


def _read(settings: WarmStartConfig) -> Weights:
    assert settings.path
    source = read_weights(local(settings.path))
    if (settings.from_moving_averages or settings.restore_moving_averages) and not source.averages:
        raise InputError(
            f"{settings.path} holds no moving averages. Turn off from_moving_averages and "
            "restore_moving_averages in train.warm_start."
        )
    return source


def warm_start(
    classifier: Classifier, settings: WarmStartConfig, class_names: Sequence[str]
) -> None:
    """Assign the variables that fit, and log a table of what was and was not restored."""
    source = _read(settings)
    matches = _matches(classifier, source, settings, class_names)
    restored = {match.name: match.source for match in matches if match.source}
    if not restored:
        reasons = ", ".join(list(dict.fromkeys(match.why_skipped for match in matches))[:3])
        raise InputError(
            f"The warm start from {settings.path} restores nothing ({reasons}). Names here are "
            f"like {matches[0].name}, and there like {', '.join(list(source.values)[:3])}. Use the "
            "same --network, or pair the scopes in train.warm_start.name_map."
        )
    averaged = settings.from_moving_averages
    if averaged is None:
        averaged = source.class_names is not None and not settings.restore_moving_averages
    values = source.values | (source.averages if averaged else {})
    weights = classifier.named_weights()
    for name, there in restored.items():
        weights[name].assign(values[there])
    classifier.head.restored = "head/kernel" in restored
    misfits = [match.name for match in matches if match.why_skipped.startswith("shape")]
    classifier.network.adapt_warm_start(classifier.blocks, misfits)
    origin = f"{'the moving averages of ' if averaged and source.averages else ''}{settings.path}"
    counts = f"{len(restored)} of {len(matches)} variables"
    _log.info("Warm start: restored %s from %s.\n%s", counts, origin, _table(matches))


def warm_start_averages(
    averages: MovingAverages,
    classifier: Classifier,
    settings: WarmStartConfig,
    class_names: Sequence[str],
) -> None:
    """Start the moving averages from the other model's."""
    source = _read(settings)
    there = {m.name: m.source for m in _matches(classifier, source, settings, class_names)}
    count = 0
    for name, average in zip(averages.names, averages.variables, strict=True):
        value = source.averages.get(there[name] or "")
        if value is not None:
            average.assign(value)
            count += 1
    _log.info("Warm start: restored %d of %d moving averages.", count, len(averages.variables))
