"""What `describe --model` tells of a model: which it is, where it came from, and how good it is."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rich.console import RenderableType

from estimator_cls.errors import counted
from estimator_cls.runs.manifest import Manifest
from estimator_cls.runs.provenance import card_of
from estimator_cls.support.results import Record, Result

__all__ = ["ModelDescription"]


def _listed(values: dict[str, Any], number_format: str = "") -> str:
    return ", ".join(
        f"{name} {value:{number_format}}" for name, value in values.items() if ":" not in name
    )


@dataclass(frozen=True, repr=False)
class ModelDescription(Result):
    """A model's id, origin, figures and findings."""

    source: str
    """The path, or the server and the version that it serves."""
    manifest: Manifest

    @property
    def id(self) -> str | None:
        """The same for a model, its pushed copies and its converted files. 0.1's have none."""
        return self.manifest.id

    def to_json(self) -> dict[str, Any]:
        """Give it as plain values: its `source`, and its manifest without the long parts."""
        card = json.loads(card_of(self.manifest), parse_constant=lambda _: None)
        return {"source": self.source, "quantize": None, **card}

    def _headline(self) -> str:
        return f"model {self.id or 'without an id'}, from {self.source}"

    def _facts(self) -> Iterator[tuple[str, str]]:
        manifest, info, origin = self.manifest, self.manifest.info, self.manifest.origin
        yield "Id", self.id or "none, as an earlier release exported it. `export` gives it one."
        yield "From", self.source
        yield "Made by", f"{f'the run {origin.run}, ' if origin else ''}step {manifest.step:,}"
        if "image_size" in info:
            parts = info["network"], f"{'x'.join(map(str, info['image_size']))} pixels"
            yield "Network", ", ".join([*parts, getattr(manifest, "quantize", None) or "float32"])
        if origin and origin.data_fingerprint:
            images = counted(origin.images, "training and validation image")
            yield "Data", f"{images}, with the fingerprint {origin.data_fingerprint}"
        if origin:
            for section in dict.fromkeys(key.partition(".")[0] for key in origin.recipe):
                chosen = (item for item in origin.recipe.items() if item[0].startswith(section))
                yield "Recipe", ", ".join(f"{key}={value}" for key, value in chosen)
        for target in info.get("rate_targets", ()):
            yield (
                "Target",
                f"{target['kind']} {target['level']:g} of {', '.join(target['classes'])}",
            )
        if manifest.figures:
            figures = _listed(manifest.figures.metrics, ".4g")
            yield "Figures", f"{figures}, on {manifest.figures.sample}"
        elif manifest.metrics:
            yield "Figures", f"{_listed(manifest.metrics, '.4g')}, on the validation images"
        yield from (("Finding", str(finding)) for finding in manifest.findings)
        if not manifest.findings and manifest.format_version > 1:
            yield "Findings", "none"
        yield "Versions", _listed(manifest.versions)

    def _records(self) -> Iterator[Record]:
        return ({"fact": name, "value": text} for name, text in self._facts())

    def parts(self) -> Iterator[RenderableType]:
        """Give the lines to print."""
        return (f"{name + ':':10}{text}" for name, text in self._facts())
