"""How to read what earlier releases stored.

Two releases wrote version 1 of every format, and the first wrote fewer fields. So within that
version, and only there, a missing field tells which of them it was.

What can be made up only from the user's images is not here: see `data/upgrade.py`,
`read_sides` in `data/image_records.py`, and `_model_findings` in `analysis/report/page.py`.
"""

from collections.abc import Mapping
from typing import Any

from estimator_cls.config import Config
from estimator_cls.config.loading import Settings
from estimator_cls.runs.manifest import Figures, Manifest, Sample
from estimator_cls.support.records import Fields

__all__ = [
    "blocks_serving",
    "examples_from_1",
    "image_lists_from_1",
    "implied_settings",
    "is_of_first_release",
    "lost_sections",
    "network_from_1",
    "tested_figures",
]

# What the first release did, before each of these became a setting.
_FIRST_RELEASE_SETTINGS: Settings = {
    "data.labels_from": "folders",
    "data.keep_masks": True,
    "data.augment.zoom_out_probability": 0.0,
    "data.manifest.confidence_column": "none",
}


def is_of_first_release(saved: Config) -> bool:
    """Whether the first release saved a run's config. It wrote every section but `decision`."""
    return "decision" not in saved.model_fields_set


def lost_sections(saved: Config) -> list[str]:
    """List the sections that every release has saved, and that a run's config lacks."""
    return sorted({*Config.model_fields} - saved.model_fields_set - {"decision"})


def implied_settings(saved: Config) -> Settings:
    """The settings that a run followed although its saved config does not state them."""
    return _FIRST_RELEASE_SETTINGS if is_of_first_release(saved) else {}


def network_from_1(fields: Fields) -> Fields:
    """Upgrade `network.json`. Its run took every token but the first for a patch."""
    return {**fields, "prefix_tokens": 1}


def examples_from_1(fields: Fields) -> Fields:
    """Upgrade `examples.json`, which did not say how the data was read."""
    return {**fields, "readings": None}


def image_lists_from_1(fields: Fields) -> Fields:
    """Upgrade `trained_on.json`, which did not list the validation images."""
    return {**fields, "validated": []}


def blocks_serving(summary: Mapping[str, Any]) -> bool:
    """Whether a summary speaks against serving. Version 1 has no findings, so any warning does."""
    if summary["format_version"] == 1:
        return bool(summary.get("warnings"))
    return any(finding["blocks"] for finding in summary.get("findings", ()))


def tested_figures(summary: Mapping[str, Any], manifest: Manifest) -> Figures | None:
    """Read an export's test figures from its run's summary, as a manifest of version 1 has none."""
    test, best = summary.get("test"), summary.get("best")
    if not (test and best and (best["step"], best["metrics"]) == (manifest.step, manifest.metrics)):
        return None
    classes, images = summary.get("per_class", {}).get("test", {}), summary["examples"]["test"]
    by_class = {
        f"{kind}:{name}": figures[kind] or 0.0
        for name, figures in classes.items()
        for kind in ("precision", "recall", "f1")
        if figures["examples"]
    }
    unscored = [name for name, figures in classes.items() if not figures["examples"]]
    sample = Sample(
        split="test", images=images, objects=images, fingerprint=None, unscored_classes=unscored
    )
    return Figures(sample=sample, metrics=test | by_class)
