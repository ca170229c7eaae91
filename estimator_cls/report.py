"""`estimator-cls report`: a run's report, with an audit of its data and the export's checks."""

import sys
from pathlib import Path

from estimator_cls import atomic
from estimator_cls.cli import Command
from estimator_cls.config import load_config
from estimator_cls.config.loading import flatten
from estimator_cls.errors import InputError
from estimator_cls.outputs import reading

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
    from estimator_cls.predictors.opening import started_run

    stated, given = _command.load_config(), _command.flags
    output = given.output and Path(given.output).expanduser()
    if output and (output.suffix.lower() not in (".html", ".htm") or output.is_dir()):
        raise InputError(f"--output must name a .html file, not {output}.")
    run = started_run(given.model or given.model_dir, stated.session)
    config = load_config(overrides=flatten(stated, only_set=True), base=run.config)
    config = config.model_copy(update={"session": stated.session})
    output = output or run.folder.report_file
    reading("the data", config.data.path, config.data.eval_path)
    from estimator_cls.insight.full_report import full_report

    atomic.write_text(output, full_report(run, config, given.audit).html())
    print(f"Wrote {output}")


if __name__ == "__main__":
    sys.exit(main())
