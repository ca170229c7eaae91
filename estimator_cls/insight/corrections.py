"""An audit as a manifest, which the user corrects in a spreadsheet and trains from."""

import csv
import io
import os
import re
from collections import defaultdict
from collections.abc import Sequence

from estimator_cls.data.index import DataIndex, inert_cell
from estimator_cls.errors import InputError
from estimator_cls.insight.findings import Findings

__all__ = ["check_listable", "manifest_text"]

_INSTEAD = "Write the findings as .json or .html instead."


def _quoted(name: str) -> str:
    mark = "'" if '"' in name else '"'
    return f"{mark}{name}{mark}"


def _needs_list(name: str, multi_label: bool) -> bool:
    """Whether a bare name would be read as a formula, or as several labels."""
    return multi_label or inert_cell(name) != name or bool(re.search(r"[,;|]|^\[", name))


def _label_cell(names: Sequence[str], multi_label: bool) -> str:
    if not multi_label and not _needs_list(names[0], multi_label):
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


def _notes(findings: Findings) -> dict[int, list[str]]:
    notes = defaultdict(list)
    for issue in findings.label_issues or ():
        notes[issue.position].append("label")
    kinds = {"copy": findings.duplicates, "leak": findings.leaks, "conflict": findings.conflicts}
    numbers = {group[0]: number for number, group in enumerate(findings.duplicates or (), 1)}
    for kind, groups in kinds.items():
        for group in groups or ():
            for at in group:
                notes[at].append(f"copy {numbers[group[0]]}" if kind == "copy" else kind)
    for outlier in findings.outliers or ():
        notes[outlier.position].append("outlier")
    return notes


def manifest_text(findings: Findings) -> str:
    """Every example with its given label, those with findings first."""
    examples, multi_label = findings.examples, findings.index.multi_label
    issues = {issue.position: issue for issue in findings.label_issues or ()}
    notes = _notes(findings)
    grouped, boxed = any(e.group for e in examples), any(e.box for e in examples)
    text = io.StringIO()
    text.write("\ufeff")  # Without it, Excel does not take the file for UTF-8.
    writer = csv.writer(text, quoting=csv.QUOTE_ALL, lineterminator="\n")
    label = "labels" if multi_label else "label"
    header = ["path", label, "suggested", "score", "findings", "split"]
    writer.writerow(header + ["group"] * grouped + ["xmin", "ymin", "xmax", "ymax"] * boxed)
    for at in dict.fromkeys([*notes, *range(len(examples))]):
        example, issue = examples[at], issues.get(at)
        writer.writerow(
            [
                os.path.abspath(example.source.path),
                _label_cell(example.label_names, multi_label),
                _label_cell(issue.suggested, multi_label) if issue else "",
                f"{issue.score:.3f}" if issue else "",
                ", ".join(notes.get(at, ())),
                findings.splits[at],
                *[inert_cell(example.group or "")] * grouped,
                *(example.box or [""] * 4 * boxed),
            ]
        )
    return text.getvalue()
