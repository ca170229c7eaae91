"""Find the most accurate model that fits a budget of size or latency, and write it.

It quantises the run's model, tries it on a smaller input and with fewer blocks, and distils a small
student only if it must. Each candidate is measured as the real file, on this CPU. If nothing fits,
the status is 1. The same command resumes an interrupted search.
"""

import shlex
import sys

from estimator_cls import api
from estimator_cls.cli import Command
from estimator_cls.formats.registry import DEFAULT_FILE_FORMAT, FILE_FORMATS
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.frontier import Frontier
from estimator_cls.support.tables import print_parts, table
from estimator_cls.support.terminal import say

__all__ = ["main"]

_command = Command("shrink", __doc__)
_command.flag(
    "format",
    str,
    None,
    f"One of saved_model, {', '.join(FILE_FORMATS)}. "
    f"Default: as --output ends, or {DEFAULT_FILE_FORMAT.name} without one.",
)
for _name, _key, _help in (
    ("unlabelled", "train.unlabelled", "More images for a student, which need no labels."),
    ("network", "model.network", "The student's network. Default: the largest ResNet that fits."),
    ("time_budget", "train.time_budget", "Seconds that the search may take."),
):
    _command.config_flag(_name, _key, _help)
_command.flags_from(api.shrink)
_command.gpu_flag()
_command.data_flags()


def _print_table(frontier: Frontier) -> None:
    header, *rows = frontier.rows()
    print_parts([table(header, rows), f"On {frontier.images:,} validation images.", ""])


@_command.entry_point
def main() -> None:
    """Search, and print the candidates and the choice."""
    options = _command.options_for(api.shrink)
    try:
        result = api.shrink(**options)
    except api.NothingFitsError as error:
        _print_table(error.frontier)
        raise
    frontier = result.frontier
    _print_table(frontier)
    test = None
    if result.test_interval:
        low, high = result.test_interval
        test = f"{frontier.metric} {result.test_score:.1%} ({100 * low:.1f} to {high:.1%})"
        if result.full_test_score is not None:
            test += f"; the full model has {result.full_test_score:.1%}"
    run = RunFolder.containing(options["model"])
    rows = [
        ("Chosen", frontier.chosen and frontier.chosen.name),
        ("Test", test),
        ("Wrote", result.path),
        ("Report", run and run.report_file.exists() and run.report_file),
        ("Next", f"estimator-cls serve --model {shlex.quote(str(result.path))}"),
    ]
    say("\n".join(f"{name + ':':9}{value}" for name, value in rows if value))


if __name__ == "__main__":
    sys.exit(main())
