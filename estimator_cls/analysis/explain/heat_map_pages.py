"""Writes a folder of heat maps: a picture for each image, a page of them, and their numbers."""

import contextlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from PIL import Image, PngImagePlugin

from estimator_cls.analysis.explain.heat_mapper import HeatMapper
from estimator_cls.analysis.pages import render
from estimator_cls.data.images.pictures import data_url, picture_of
from estimator_cls.data.index import Example
from estimator_cls.errors import InputError
from estimator_cls.models.saved_run import SavedRun
from estimator_cls.support import atomic
from estimator_cls.support.outputs import reading_files, writing

__all__ = ["HeatMap", "write_heat_maps"]

_FORMAT_VERSION = 1
_SHOWN, _SHOWN_SIDE = 200, 256
_LONGEST_NAME_BYTES = 200
_LIST, _PAGE = "heat_maps.jsonl", "index.html"
# In each picture, so that it is known as ours even where a killed command left no list.
_SOFTWARE = "estimator-cls explain"


class HeatMap(NamedTuple):
    """One image's row. `peak` is in shares of its width and height, and `picture` a data URL."""

    id: str
    class_name: str
    probability: float
    peak: tuple[float, float]
    file: str
    picture: str


def _file_name(example_id: str, taken: set[str]) -> str:
    """Make one plain, unused file name of an id, which may be absolute or climb out with `..`."""
    plain = re.sub(r"[^\w.#-]+", "_", example_id).lstrip("._-")
    stem = plain.encode()[-_LONGEST_NAME_BYTES:].decode(errors="ignore") or "image"
    name, number = f"{stem}.png", 1
    while name.casefold() in taken:
        number += 1
        name = f"{stem}-{number}.png"
    taken.add(name.casefold())
    return name


def _listed(output: Path) -> set[str]:
    """Name the files that an earlier command's list shows to be ours."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        entries = [json.loads(line) for line in (output / _LIST).read_bytes().splitlines()]
        if entries and all({"format_version", "peak", "map"} <= set(entry) for entry in entries):
            return {_LIST, _PAGE, *(entry["file"] for entry in entries)}
    return set()


def _is_heat_map(file: Path) -> bool:
    with contextlib.suppress(OSError), Image.open(file, formats=["PNG"]) as image:
        return image.info.get("Software") == _SOFTWARE
    return False


def _check_ours(output: Path, names: Sequence[str], examples: Sequence[Example]) -> None:
    with writing(*(output / name for name in names)):
        reading_files("the data", (example.source.path for example in examples))
    ours = _listed(output)
    for name in (_PAGE, _LIST, *names):
        if (output / name).exists() and name not in ours and not _is_heat_map(output / name):
            raise InputError(f"{output} holds {name} of its own. Choose another --output.")


def write_heat_maps(
    run: SavedRun, examples: Sequence[Example], wanted: int | None, output: Path
) -> list[HeatMap]:
    """Draw the `wanted` class, or each image's top one, into the folder `output`."""
    lines, shown, taken = [], list[tuple[object, str, str]](), set[str]()
    names = [_file_name(example.id, taken) for example in examples]
    rows: list[HeatMap] = []
    _check_ours(output, names, examples)
    mark = PngImagePlugin.PngInfo()
    mark.add_text("Software", _SOFTWARE)
    drawings = HeatMapper(run, wanted).draw(examples)
    for example, name, drawing in zip(examples, names, drawings, strict=True):
        chosen, probability, grid, peak, drawn = drawing
        with atomic.replacing(output / name, durable=False) as temporary:
            drawn.save(temporary, "PNG", compress_level=3, pnginfo=mark)
        entry = {
            "format_version": _FORMAT_VERSION,
            "id": example.id,
            "file": name,
            "labels": example.label_names,
            "class": run.model.class_names[chosen],
            "probability": round(probability, 6),
            "peak": [round(share, 4) for share in peak],
            "map": grid.astype(float).round(3).tolist(),
        }
        lines.append(json.dumps(entry, ensure_ascii=False) + "\n")
        if len(shown) < _SHOWN:
            shown.append((entry, data_url(picture_of(example, _SHOWN_SIDE)), data_url(drawn)))
        small = shown[-1][2] if len(lines) <= _SHOWN else ""
        found = run.model.class_names[chosen], probability, peak
        rows.append(HeatMap(example.id, *found, name, small))
    atomic.write_text(output / _LIST, "".join(lines))
    page = render("heat_maps", name=run.folder.path.name, total=len(examples), shown=shown)
    atomic.write_text(output / _PAGE, page)
    return rows
