"""Check that an export has no blocking finding, and will answer the same on TensorFlow Serving.

Exits with status 1, naming each failed check and its remedy, if not. A TFLite or ONNX
file is checked in its own runtime.
"""

import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from estimator_cls import api
from estimator_cls.cli import STDOUT, Command
from estimator_cls.errors import InputError
from estimator_cls.storage.staging import deliver_text

if TYPE_CHECKING:
    from estimator_cls.gate.report import Report

__all__ = ["main"]

_command = Command("validate", __doc__)
_FLAGS = _command.flags
_command.flags_from(api.validate, skip=["min_metrics"])
_command.flag(
    "min_metric",
    tuple,
    [],
    "NAME=VALUE, such as accuracy=0.9 or recall:CLASS=0.9: the worst acceptable result on --data, "
    "or without it, in the run's test figures, else its validation figures; may be repeated.",
)
_command.data_flags()
_command.output_flag(
    "json", "Print JSON in place of the table, or with a value, write it to that file."
)
_command.output_flag("junit", "The same, for JUnit XML.")
_command.config_flag("gpu", "session.gpu", "The GPU to run the export on. By default, none.")


@_command.entry_point
def main() -> int:
    """Run the checks. The status is 1 if one fails."""
    if _FLAGS.json == _FLAGS.junit == STDOUT:
        raise InputError("Only one of --json and --junit can print. Give the other a file name.")
    for name in ("data", "baseline", "server", "grpc_server", "push_to", "json", "junit"):
        if _FLAGS[name].value == "":  # An unset shell variable must not turn a gate off.
            raise InputError(f"--{name} is empty. Give it a value, or leave it out.")
    options = _command.options_for(api.validate)
    report = api.validate(min_metrics=dict(map(_parse_bound, _FLAGS.min_metric)), **options)
    _show(report, options["config"].project.cache_dir)
    return 0 if report.passed else 1


def _parse_bound(text: str) -> tuple[str, float]:
    name, _, value = text.rpartition("=")
    try:
        if name.strip() and math.isfinite(float(value)):
            return name.strip(), float(value)
    except ValueError:
        pass
    raise InputError(f"--min_metric {text}: write it as NAME=VALUE, such as accuracy=0.9.")


def _show(report: "Report", cache_dir: Path | None) -> None:
    from rich.console import Console

    if STDOUT in (_FLAGS.json, _FLAGS.junit):
        print(report.summary(), file=sys.stderr)
    else:
        # One line a check in a log, so that it can be searched.
        console = Console(width=None if sys.stdout.isatty() else 10_000)
        with console.capture() as table:
            console.print(report.table())
        print("\n".join(line.rstrip() for line in table.get().splitlines()))
        print(f"\n{report.summary()}", file=sys.stdout if report.passed else sys.stderr, flush=True)
    for target, render in ((_FLAGS.json, report.to_json), (_FLAGS.junit, report.to_junit)):
        if target == STDOUT:
            print(render(), end="")
        elif target:
            deliver_text(target, render(), cache_dir)


if __name__ == "__main__":
    sys.exit(main())
