"""Path patterns, such as `{split}/{label}/*.jpg`, which select files and name their parts."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from estimator_cls.data.index import split_named
from estimator_cls.data.readers.files import split_in_name
from estimator_cls.errors import InputError

__all__ = ["OUTSIDE_PATTERN", "Fields", "Patterns", "escaped"]

OUTSIDE_PATTERN = "outside the pattern"
_FIELDS = ("label", "split", "group", "_")
_TOKEN = re.compile(
    r"(?P<folders>\*\*/?)|(?P<any>\*)|\{(?P<field>[^{}]*)\}|(?P<text>(?:\\.|[^\\*{}])+)|(?P<stray>.)",
    re.DOTALL,
)


class Fields(NamedTuple):
    """What a pattern says of one path. A field that the pattern lacks is None."""

    label: str | None
    split: str | None
    group: str | None
    class_depth: int | None
    """How many folders lie above the label."""


def escaped(path: str) -> str:
    """Write a path so that a pattern takes it as it is."""
    return re.sub(r"([\\*{}])", r"\\\1", path)


class Patterns:
    """Some patterns, of which the first that matches a path counts. None at all selects all."""

    def __init__(self, patterns: Sequence[str] | None) -> None:
        self._expressions = [_compiled(pattern) for pattern in patterns or ()]
        self.names_labels = any(
            name.startswith("label") for each in self._expressions for name in each.groupindex
        )

    def select(self, paths: Iterable[str]) -> list[str]:
        """Keep the paths that match."""
        return [path for path in paths if not self._expressions or self.match(path)]

    def match(self, path: str) -> Fields | None:
        """Read a path's fields, or return None if no pattern matches it."""
        path = _as_text(path)
        for expression in self._expressions:
            found = expression.fullmatch(path)
            if not found:
                continue
            values, class_depth = defaultdict(list), None
            for name, value in found.groupdict().items():
                values[name.rstrip("0123456789")].append(value)
                if name.startswith("label"):
                    class_depth = path.count("/", 0, found.start(name))
            label, word, group = (" ".join(values[name]) for name in ("label", "split", "group"))
            split = (split_named(word) or split_in_name(word)) if word else None
            if split or not word:
                return Fields(label or None, split, group or None, class_depth)
        return None


def _as_text(name: str) -> str:
    """Read a file's name as UTF-8, whatever the locale."""
    if name.isascii() or not re.search("[\udc80-\udcff]", name):
        return name
    return os.fsencode(name).decode(errors="surrogateescape")


def _compiled(pattern: str) -> re.Pattern[str]:
    tokens = list(_TOKEN.finditer(_as_text(pattern).removeprefix("./")))
    expression, wildcard = "", ""
    for position, token in enumerate(tokens):
        if token["stray"] or token["field"] not in (None, *_FIELDS):
            raise InputError(
                f"--pattern {pattern}: {token[0]} is not understood. The fields are {{label}}, "
                "{split}, {group} and {_}. Put a backslash before a brace in a name."
            )
        if token["text"]:
            is_last = position == len(tokens) - 1
            text = _literal(token["text"], is_last)
            # A field ends where the text after it first occurs. Never going back on that keeps a
            # pattern with many fields quick.
            expression += wildcard + text if is_last else f"(?>{wildcard}{text})"
            wildcard = ""
        elif wildcard:
            if token["folders"] or "P<" in wildcard or token["field"]:
                raise InputError(
                    f"--pattern {pattern}: nothing tells where {token[0]} begins. Put the text "
                    "that separates the fields before it, as in {label}_{_}.jpg."
                )
        elif token["folders"]:
            expression += "(?:.*/)?" if token[0].endswith("/") else ".*"
        elif token["field"] in (None, "_"):
            wildcard = "[^/]*?" if token["any"] else "[^/]+?"
        else:
            wildcard = f"(?P<{token['field']}{position}>[^/]+?)"
    return re.compile(expression + wildcard, re.DOTALL)


def _literal(written: str, is_last: bool) -> str:
    """Match text in either Unicode form, and a file's suffix in either letter case."""
    text, suffix = re.sub(r"\\(.)", r"\1", written), ""
    if is_last and (ending := re.search(r"\.\w+$", text)):
        text, suffix = text[: ending.start()], f"(?i:{re.escape(ending[0])})"
    forms = {text, *(unicodedata.normalize(form, text) for form in ("NFC", "NFD"))}
    return f"(?:{'|'.join(map(re.escape, sorted(forms)))}){suffix}"
