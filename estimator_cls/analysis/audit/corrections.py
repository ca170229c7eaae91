"""An audit as a manifest, which the user corrects in a spreadsheet and trains from."""

import csv
import io
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from estimator_cls.analysis.audit.findings import AuditFindings
from estimator_cls.config import Config
from estimator_cls.data.index import DataIndex, inert_cell
from estimator_cls.data.memo import Memo
from estimator_cls.data.readers.table import decode_text, parse_delimited
from estimator_cls.data.sources import digest_of
from estimator_cls.errors import InputError
from estimator_cls.storage.staging import fetch
from estimator_cls.support import atomic
from estimator_cls.support.urls import absolute, as_location

__all__ = ["check_listable", "check_unedited", "label_cell", "manifest_text", "write_manifest"]

_INSTEAD = "Write the findings as .json or .html instead."
# The columns that each audit fills anew. The others are the user's to correct.
_ADVICE = ("suggested", "score", "findings")


def _quoted(name: str) -> str:
    mark = "'" if '"' in name else '"'
    return f"{mark}{name}{mark}"


def _needs_list(name: str, multi_label: bool) -> bool:
    """Whether a bare name would be read as a formula, or as several labels."""
    return multi_label or inert_cell(name) != name or bool(re.search(r"[,;|]|^\[", name))


def label_cell(names: Sequence[str], as_list: bool) -> str:
    """Write labels as a cell, which is a list if that is asked for or the name needs one."""
    if not as_list and not _needs_list(names[0], as_list):
        return names[0]
    return f"[{', '.join(map(_quoted, names))}]"


def check_listable(index: DataIndex) -> None:
    """Refuse data that would not read back from a CSV file as it is."""
    for name in index.class_names:
        unquotable = "\\" in name or ('"' in name and "'" in name)
        if name != name.strip() or (unquotable and _needs_list(name, index.multi_label)):
            raise InputError(f"A CSV manifest cannot hold the class name {name!r}. {_INSTEAD}")
    for example in index.select("all"):
        path, _, length, raw_shape = example.source
        if length >= 0 or raw_shape:
            raise InputError(f"A manifest lists image files, and {path} holds records. {_INSTEAD}")
        if path != path.strip() or "\r" in path or path.encode(errors="replace").decode() != path:
            raise InputError(f"A CSV manifest cannot hold the path {path!r}. Rename the file.")


def _notes(findings: AuditFindings) -> dict[int, list[str]]:
    notes = defaultdict(list)
    for issue in findings.label_issues or ():
        notes[issue.position].append("label")
    kinds = {"copy": findings.duplicates, "leak": findings.leaks, "conflict": findings.conflicts}
    numbers = {group[0]: number for number, group in enumerate(findings.duplicates or (), 1)}
    for kind, groups in kinds.items():
        for group in groups or ():
            for at in group:
                notes[at].append(f"copy {numbers[group[0]]}" if kind == "copy" else kind)
    for number, group in enumerate(findings.near_leaks or (), 1):
        for at in group:
            notes[at].append(f"near shot {number}")
    for outlier in findings.outliers or ():
        notes[outlier.position].append("outlier")
    return notes


def manifest_text(findings: AuditFindings) -> str:
    """Every example with its given label, those with findings first."""
    examples, multi_label = findings.examples, findings.index.multi_label
    issues = {issue.position: issue for issue in findings.label_issues or ()}
    notes = _notes(findings)
    grouped, boxed = any(e.group for e in examples), any(e.box for e in examples)
    text = io.StringIO()
    text.write("\ufeff")  # Without it, Excel does not take the file for UTF-8.
    writer = csv.writer(text, quoting=csv.QUOTE_ALL, lineterminator="\n")
    label = "labels" if multi_label else "label"
    header = ["path", label, *_ADVICE, "split"]
    writer.writerow(header + ["group"] * grouped + ["xmin", "ymin", "xmax", "ymax"] * boxed)
    for at in dict.fromkeys([*notes, *range(len(examples))]):
        example, issue = examples[at], issues.get(at)
        writer.writerow(
            [
                os.path.abspath(example.source.path),
                label_cell(example.label_names, multi_label),
                label_cell(issue.suggested, multi_label) if issue else "",
                f"{issue.score:.3f}" if issue else "",
                ", ".join(notes.get(at, ())),
                findings.splits[at],
                *[inert_cell(example.group or "")] * grouped,
                *(example.box or [""] * 4 * boxed),
            ]
        )
    return text.getvalue()


def _rows_digest(content: bytes) -> str:
    """Sum up what a manifest says, whatever encoding, quoting and order a spreadsheet gave it."""
    try:
        text = decode_text(content, "", None)
        table = parse_delimited(text, "", lambda name: name == "path")
    except InputError:
        return digest_of(content)
    rows = [
        sorted(pair for pair in zip(table.header, row.cells, strict=True) if pair[0] not in _ADVICE)
        for row in table.rows
    ]
    return digest_of(ascii(sorted(rows, key=ascii)).encode())


def _record(content: bytes, config: Config) -> Memo:
    """Find the cache's note that an audit of this data has written a manifest with these rows."""
    # The data is part of it, as an audit of a corrected manifest has the corrections in its own.
    data = config.data.path and absolute(config.data.path)
    return Memo(config.project.cache_dir, "audits", str(data), _rows_digest(content))


def check_unedited(output: str | Path, index: DataIndex, config: Config) -> None:
    """Refuse to replace a CSV file unless its rows are an audit's own, or those of the data."""
    file = fetch(output, config.project.cache_dir)
    content = file.read_bytes() if file.is_file() else b""
    if not content or _record(content, config).read():
        return
    if _rows_digest(content) != _rows_digest(manifest_text(AuditFindings(index)).encode()):
        path = as_location(output)
        raise InputError(
            f"{path} has rows that differ from the data's, and writing it again would lose any "
            "corrections in it. Choose another --output, or delete it. To audit the corrected "
            f"labels, pass --data {path} with another --output."
        )


def write_manifest(file: Path, findings: AuditFindings, config: Config) -> None:
    """Write the manifest, and note its rows so that a later audit knows whether it was edited."""
    content = manifest_text(findings).encode()
    atomic.write_bytes(file, content)
    _record(content, config).write(True)
