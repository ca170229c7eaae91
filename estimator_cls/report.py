"""`estimator-cls report`: a run's report, with an audit of its data and the export's checks."""

import sys

from estimator_cls import api
from estimator_cls.cli import Command
from estimator_cls.support.terminal import say

__all__ = ["main"]

_command = Command(
    "report",
    "Write a run's report.html again, with an audit of its data and the checks of `validate`.",
)
_command.flags_from(api.report)
for _name, _key, _help in (
    ("data", "data.path", "The run's data, if it has moved."),
    ("eval_data", "data.eval_path", "The run's validation data, if it has moved."),
    ("image_root", "data.image_root", "The folder that a manifest's paths start from."),
    ("cache_dir", "project.cache_dir", "The cache folder that runs share."),
):
    _command.config_flag(_name, _key, _help)
_command.gpu_flag()


@_command.entry_point
def main() -> None:
    """Write the report."""
    page = api.report(**_command.options_for(api.report))
    say(f"Wrote {page.path}")


if __name__ == "__main__":
    sys.exit(main())
