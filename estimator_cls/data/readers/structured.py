"""Making a table of JSON or XML: an object for each image, COCO, CVAT, or a mapping."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

from estimator_cls.data.index import split_named
from estimator_cls.data.readers.files import is_image_name
from estimator_cls.data.readers.table import Cell, Row, Table
from estimator_cls.errors import InputError

__all__ = ["flattened", "looks_like_json", "parse_json", "parse_xml", "table_of"]

_JSON_START = re.compile(r'(?:\s|(?:#|//).*\n)*(\[\s*)?\{\s*"')
_BETWEEN_OBJECTS = re.compile(r"(?:[\s,\[\]]+|(?:#|//).*)*")
_MOST_KEYS = 10_000
_EDGES = ("xmin", "ymin", "xmax", "ymax")
_Object = dict[str, Any]


def looks_like_json(text: str) -> bool:
    """Tell whether text starts as a JSON object, or an array of them, does."""
    return bool(_JSON_START.match(text))


def flattened(value: object) -> dict[str, Cell]:
    """Give each value in nested objects under its keys, joined by dots. Lists become tuples."""
    found: dict[str, list[str]] = defaultdict(list)
    listed: set[str] = set()
    pending = [("", value, False)]
    while pending:
        key, item, in_list = pending.pop()
        if isinstance(item, dict):
            below = [(f"{key}.{str(k).strip()}".lstrip("."), v, in_list) for k, v in item.items()]
            pending += reversed(below)
        elif isinstance(item, list | tuple) and item:
            pending += [(key, element, True) for element in reversed(item)]
        else:
            text = item.strip() if isinstance(item, str) else json.dumps(item, default=str)
            found[key] += [] if item in ([], ()) else ["" if item is None else text]
            listed.update([key] * (in_list or item in ([], ())))
    return {key: tuple(values) if key in listed else values[0] for key, values in found.items()}


def table_of(name: str, objects: list[tuple[int, _Object]]) -> Table:
    """Make a table of objects, each with its line. Nested keys become columns such as `a.b`."""
    flat = [(line, flattened(fields)) for line, fields in objects]
    header = list({key: None for _, fields in flat for key in fields})
    if len(header) > _MOST_KEYS:
        raise InputError(f"{name} has over {_MOST_KEYS:,} keys. Give each image the same ones.")
    rows = [Row(line, [fields.get(key, "") for key in header]) for line, fields in flat]
    return Table(name, header, [row for row in rows if any(row.cells)])


def parse_json(text: str, name: str, boxes: bool) -> Table:
    """Parse consecutive objects, or one that describes all the images."""
    objects = list(_objects(text, name))
    whole = objects[0][1] if len(objects) == 1 else None
    if whole:
        if isinstance(whole.get("images"), list) and whole.keys() & {"annotations", "categories"}:
            return _coco(whole, name, boxes)
        return table_of(name, [(1, fields) for fields in _entries(whole)])
    return _label_studio(objects, name)


def _label_studio(tasks: list[tuple[int, _Object]], name: str) -> Table:
    """Make a table of objects. If they are Label Studio's tasks, drop the skipped annotations."""
    annotated = []
    for _, task in tasks:
        if "data" in task and isinstance(task.get("annotations"), list):
            kept = (each for each in task["annotations"] if isinstance(each, dict))
            task["annotations"] = [each for each in kept if not each.get("was_cancelled")]
        annotated.append("data" not in task or task.get("annotations") != [])
    table = table_of(name, [(position, task) for position, (_, task) in enumerate(tasks)])
    table.rows = [Row(tasks[row.line][0], row.cells, not annotated[row.line]) for row in table.rows]
    return table


def _objects(text: str, name: str) -> Iterator[tuple[int, _Object]]:
    """Yield objects that are on their own lines, spread over several, or in one array."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
    position, counted, line = 0, 0, 1
    while gap := _BETWEEN_OBJECTS.match(text, position):
        if gap.end() >= len(text):
            break
        line += text.count("\n", counted, gap.end())
        counted = gap.end()
        try:
            value, position = decoder.raw_decode(text, counted)
            if not isinstance(value, dict):
                raise ValueError("this is not an object")
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{name}, line {getattr(error, 'lineno', line)}: {getattr(error, 'msg', error)}. "
                'Write one object a line, such as {"path": "a.jpg", "label": "cat"}.'
            ) from error
        yield line, value


def _entries(whole: _Object) -> list[_Object]:
    """Take a lone object apart: it may map paths to labels, classes to paths, or hold a list."""
    if any(map(is_image_name, whole)):
        return [
            {"path": path, **(value if isinstance(value, dict) else {"label": value})}
            for path, value in whole.items()
        ]
    lists = {key: value for key, value in whole.items() if isinstance(value, list) and value}
    of_objects = {key: value for key, value in lists.items() if isinstance(value[0], dict)}
    if len(lists) < len(whole) and not of_objects:
        return [whole]
    role = "split" if all(map(split_named, lists)) else "label"
    if len(of_objects) == 1 and role == "label":
        return [element for element in next(iter(of_objects.values())) if isinstance(element, dict)]
    return [
        {**(item if isinstance(item, dict) else {"path": item}), role: key}
        for key, value in lists.items()
        for item in value
    ]


def _annotated(fields: _Object, objects: list[tuple[str, list[Any]]], boxes: bool) -> list[_Object]:
    """Give an image's row with all its labels, or a row for each of its boxes."""
    if boxes:
        return [
            {**fields, "label": label, **dict(zip(_EDGES, edges, strict=True))}
            for label, edges in objects
            if edges
        ]
    return [{**fields, "label": sorted({label for label, _ in objects})}]


def _coco(whole: _Object, name: str, boxes: bool) -> Table:
    try:
        if "categories" not in whole:  # Such as the captions.
            return table_of(name, [(1, {"path": image["file_name"]}) for image in whole["images"]])
        names = {category["id"]: str(category["name"]) for category in whole["categories"]}
        objects = defaultdict(list)
        for annotation in whole.get("annotations", ()):
            edges = []
            if boxes and annotation.get("bbox"):
                x, y, width, height = map(float, annotation["bbox"])
                edges = [x, y, x + width, y + height]
            objects[annotation["image_id"]].append((names[annotation["category_id"]], edges))
        rows = [
            fields
            for image in whole["images"]
            for fields in _annotated({"path": image["file_name"]}, objects[image["id"]], boxes)
        ]
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{name} looks like COCO's JSON, but a key, an id or a box in it is missing or wrong "
            f"({error}). Export it again."
        ) from error
    return table_of(name, [(1, fields) for fields in rows])


def parse_xml(text: str, name: str, boxes: bool) -> Table:
    """Parse CVAT's XML, in which an image has a tag or a shape for each of its labels."""
    try:
        images = ElementTree.fromstring(text.lstrip()).findall("image[@name]")
    except (ElementTree.ParseError, ValueError) as error:
        raise InputError(f"{name} is not well-formed XML ({error}). Export it again.") from error
    rows = []
    for image in images:
        objects = [
            (shape.attrib["label"], [shape.get(edge) for edge in ("xtl", "ytl", "xbr", "ybr")])
            for shape in image.findall("*[@label]")
        ]
        objects = [(label, edges if all(edges) else []) for label, edges in objects]
        fields = {"path": image.get("name"), "subset": image.get("subset")}
        rows += _annotated(fields, objects, boxes)
    return table_of(name, [(1, fields) for fields in rows])
