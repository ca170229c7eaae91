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
_command.flag("model", str, None, "The run folder. Its best export is reported.")
_command.flag("model_dir", str, None, "The same as --model.")
_command.flag("output", str, None, "A .html file. Default: the run's report.html.")
_command.flag("audit", bool, True, "Audit the data; --noaudit saves that time.")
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
    given, config = _command.flags, _command.load_config()
    page = api.report(
        given.model or given.model_dir, given.output, audit=given.audit, config=config
    )
    say(f"Wrote {page.path}")


if __name__ == "__main__":
    sys.exit(main())
