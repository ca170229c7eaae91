"""The outcome of a validation, as a table, JSON or JUnit XML."""

import json
import math
import re
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Literal
from xml.etree import ElementTree

from rich.table import Table
from rich.text import Text

from estimator_cls.runs.findings import Finding
from estimator_cls.support.results import Record, Result
from estimator_cls.support.urls import Location, with_urls

__all__ = ["CheckResult", "Report"]

_STYLES = {"passed": "green", "failed": "bold red", "skipped": "yellow"}
# Class and file names reach the report. XML forbids these, and a terminal would obey some.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one check.

    Args:
        name: The check's name, one of `CHECK_NAMES`.
        status: Whether it passed, failed or was skipped.
        detail: What it found, or why it was skipped.
        remedy: What to do about a failure. Otherwise empty.
        seconds: How long it took.
    """

    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str
    remedy: str = ""
    seconds: float = 0.0


@dataclass(repr=False)
class Report(Result):
    """The outcome of every check on one export.

    Args:
        model: The version folder or the file that was checked.
        serving_version: The TensorFlow Serving release that it was checked against.
        checks: Each check's result, in the order that they ran.
        metrics: The export's scores on the data, if any was given.
        pushed_to: The folder that it was published as, if it was.
        findings: What its run and the data say against it, waived or not.
    """

    model: Location
    serving_version: str
    checks: list[CheckResult] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    pushed_to: Location | None = None
    findings: list[Finding] = field(default_factory=list)

    @property
    def failures(self) -> list[CheckResult]:
        """The results of the checks that failed."""
        return [check for check in self.checks if check.status == "failed"]

    @property
    def passed(self) -> bool:
        """Whether no check failed."""
        return not self.failures

    def summary(self) -> str:
        """Summarise the report for a person to read.

        Returns:
            A line that says whether the export is valid, then each failed check with its remedy.
        """
        counts: Counter[str] = Counter(check.status for check in self.checks)
        tally = ", ".join(f"{counts[status]} {status}" for status in _STYLES)
        lines = [f"{self.model} is {'valid' if self.passed else 'refused'}: {tally}."]
        lines += [f"{c.name}: {c.detail}\n  Remedy: {c.remedy}" for c in self.failures]
        if self.pushed_to:
            lines.append(f"Published as {self.pushed_to}")
        return _printable("\n".join(lines))

    def _headline(self) -> str:
        return self.summary().partition("\n")[0].rstrip(".")

    def _records(self) -> list[Record]:
        return [asdict(check) for check in self.checks]

    def table(self) -> Table:
        """Lay the checks out for a terminal.

        Returns:
            A Rich table with one row for each check.
        """
        table = Table("Check", "Result", box=None, pad_edge=False)
        table.add_column("Detail", overflow="fold")
        for check in self.checks:
            status = Text(check.status, style=_STYLES[check.status])
            table.add_row(check.name, status, Text(_printable(check.detail)))
        return table

    def to_json(self) -> str:
        """Write the report for a program to read.

        Returns:
            A JSON document, in which a metric that is not finite is null.
        """
        document = {
            "format_version": 2,
            "model": str(self.model),
            "serving_version": self.serving_version,
            "passed": self.passed,
            "checks": [asdict(check) for check in self.checks],
            "findings": [asdict(finding) for finding in self.findings],
            "metrics": {k: v if math.isfinite(v) else None for k, v in self.metrics.items()},
            "pushed_to": str(self.pushed_to) if self.pushed_to else None,
        }
        return json.dumps(document, indent=2) + "\n"

    def to_junit(self) -> str:
        """Write the report for a CI system to show.

        Returns:
            A JUnit XML document with one test case for each check.
        """
        root = ElementTree.Element("testsuites")
        suite = ElementTree.SubElement(
            root,
            "testsuite",
            name=_printable(f"validate {self.model}"),
            tests=str(len(self.checks)),
            failures=str(len(self.failures)),
            errors="0",
            skipped=str(sum(check.status == "skipped" for check in self.checks)),
        )
        for check in self.checks:
            case = ElementTree.SubElement(
                suite, "testcase", classname="validate", name=check.name, time=str(check.seconds)
            )
            detail = _printable(check.detail)
            if check.status == "failed":
                failure = ElementTree.SubElement(case, "failure", message=detail)
                failure.text = f"{detail}\nRemedy: {_printable(check.remedy)}"
            elif check.status == "skipped":
                ElementTree.SubElement(case, "skipped", message=detail)
            else:
                ElementTree.SubElement(case, "system-out").text = detail
        ElementTree.indent(root)
        return ElementTree.tostring(root, encoding="us-ascii").decode() + "\n"


def _printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], with_urls(text))
