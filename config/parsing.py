"""Parsing YAML and JSON to plain dicts, leaving each scalar for its field's type to interpret."""

import codecs
import itertools
import json
import re
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path

import yaml

from estimator_cls.errors import InputError
from estimator_cls.support.outputs import reading

__all__ = ["parse_value", "read_mapping"]

_MOST_BYTES = 16 * 2**20
_MOST_VALUES, _DEEPEST = 1_000_000, 100


def _unique_keys(pairs: Sequence[tuple[object, object]]) -> dict[str, object]:
    mapping: dict[str, object] = {}
    for key, value in pairs:
        name = str(key).strip()
        if name in mapping:
            raise ValueError(f"the key {name} appears twice; keep one")
        mapping[name] = value
    return mapping


def _children(node: yaml.Node) -> Iterable[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return itertools.chain.from_iterable(node.value)
    return node.value if isinstance(node, yaml.SequenceNode) else ()


class _TextLoader(yaml.SafeLoader):
    """A loader that keeps scalars as text, where YAML makes `007` 7, `no` False and `1:30` 90."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_document(self, node: yaml.Node) -> object:
        level, count, depth = [node], 0, 0
        while level:
            children = itertools.chain.from_iterable(map(_children, level))
            level = list(itertools.islice(children, _MOST_VALUES + 1))
            count, depth = count + len(level), depth + 1
            if count > _MOST_VALUES or depth > _DEEPEST:
                raise ValueError(
                    f"it has over {_MOST_VALUES:,} values or {_DEEPEST} levels, as when an anchor "
                    "refers to itself; write the value out"
                )
        return super().construct_document(node)

    def construct_mapping(
        self, node: yaml.MappingNode, deep: bool = False
    ) -> dict[Hashable, object]:
        _unique_keys([(key.value, None) for key, _ in node.value])
        return super().construct_mapping(node, deep)


def _decode(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16")
    if b"\0" in raw[:2]:
        return raw.decode("utf-16-be" if raw[0] == 0 else "utf-16-le")
    return raw.decode("utf-8-sig")


def _parse(text: str) -> object:
    try:
        return json.loads(text, object_pairs_hook=_unique_keys)
    except json.JSONDecodeError:
        # Editors indent with tabs and web pages with no-break spaces; YAML takes neither.
        spaced = re.sub(
            r"(?m)^[ \t\u00a0]+|[ \t\u00a0]+(?=\r?$)|(?<=:)[\t\u00a0]+",
            lambda blank: blank[0].replace("\u00a0", " ").replace("\t", "    "),
            text,
        )
        return yaml.load(spaced, _TextLoader)


def _explain(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f"line {error.problem_mark.line + 1}: {error.problem}"
    return " ".join(str(error).split())


def read_mapping(path: Path) -> dict[str, object]:
    """Read a YAML or JSON config file as a dict, or raise `InputError`."""
    reading("the config", path)
    try:
        with path.open("rb") as file:
            raw = file.read(_MOST_BYTES + 1)
        if len(raw) > _MOST_BYTES:
            raise InputError(f"{path} is over 16 MiB, so it is no config file. Check --config.")
        content = _parse(_decode(raw))
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read the config file {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML or JSON: {_explain(error)}.") from error
    if not isinstance(content, dict | None):
        raise InputError(f"{path} must hold sections with keys, such as `train: {{epochs: 5}}`.")
    return content or {}


def parse_value(text: str) -> object:
    """Parse the right side of `--set key=value` as a YAML list, mapping or null, or else text."""
    if text.strip() not in ("null", "~", "") and not text.lstrip().startswith(("[", "{")):
        return text.strip()
    try:
        return yaml.load(text, _TextLoader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"--set cannot read {text}: {_explain(error)}.") from error
