"""Score an export, a run, a checkpoint, or a TFLite or ONNX file on labelled images.

Without --data, the images are those of the model's own run.
"""

import logging
import re
import sys
from pathlib import Path
from typing import Any

from estimator_cls import api
from estimator_cls.analysis.evaluate.result import headline, tables, write_tensorboard
from estimator_cls.cli import ANY_MODEL, STDOUT, Command
from estimator_cls.config import ProjectConfig
from estimator_cls.errors import InputError
from estimator_cls.runs.folder import RunFolder
from estimator_cls.storage.staging import deliver_text, delivering
from estimator_cls.support.tables import print_parts

__all__ = ["main"]

_log = logging.getLogger("estimator_cls.evaluate")
_command = Command("evaluate", __doc__)
_FLAGS = _command.flags
_command.flag("model", str, None, ANY_MODEL)
_command.data_flags()
_command.flag("split", str, None, "The split to score, or all. Default: test, else val.")
_command.flag("top_k", list, None, "Report accuracy at each k: 1,3,5. Default: 5.")
_command.flag("batch_size", int, 32, "Images at a time.")
_command.flag("max_batches", int, None, "Score this many batches, spread over the split.")
_command.flag("tensorboard", str, None, "A log folder, or none. Default: the run's own.")
_command.flag("watch", bool, False, "Score each checkpoint of a run until its training ends.")
_command.flag("timeout", float, 3600, "With --watch, seconds to wait for a new checkpoint.")
_command.output_flag("json", "Print JSON, or with a value, write it to that file.")
_command.gpu_flag("the first GPU; with --watch, none")


@_command.entry_point
def main() -> None:
    """Score the model, or each checkpoint of a run, and show the results."""
    if not _FLAGS.model:
        raise InputError("Give --model: a run folder, an export, a checkpoint or a converted file.")
    config = _command.load_config()
    if _FLAGS.json not in (None, STDOUT) and Path(_FLAGS.json).expanduser().is_dir():
        raise InputError(f"--json {_FLAGS.json} is a folder. Give a file's name, or no value.")
    options: dict[str, Any] = {
        "split": _FLAGS.split,
        "top_k": _top_k(),
        "batch_size": _FLAGS.batch_size,
        "max_batches": _FLAGS.max_batches,
        "config": config,
    }
    if not _FLAGS.watch:
        result = api.evaluate(_FLAGS.model, **options)
        _record(result, result.to_json(indent=2) + "\n")
        if _FLAGS.json == STDOUT:
            print(result.to_json(indent=2))
        else:
            print_parts(tables(result))
        return
    lines = ""
    for result in api.watch(_FLAGS.model, timeout=_FLAGS.timeout, **options):
        _record(result, lines := f"{lines}{result.to_json()}\n")
        line = f"Step {result.step}: {headline(result)}, loss {result.loss:.4f} ({result.split})"
        print(result.to_json() if _FLAGS.json == STDOUT else line, flush=True)


def _top_k() -> list[int] | None:
    try:
        return _FLAGS.top_k and [int(k) for k in _FLAGS.top_k]
    except ValueError:
        raise InputError("--top_k takes whole numbers with commas between: 1,3,5.") from None


def _record(result: api.Evaluation, json_text: str) -> None:
    cache_dir = ProjectConfig.get_default().cache_dir
    if _FLAGS.json not in (None, STDOUT):
        deliver_text(_FLAGS.json, json_text, cache_dir)
    if _FLAGS.tensorboard:
        if _FLAGS.tensorboard != "none":
            with delivering(_FLAGS.tensorboard, cache_dir) as folder:
                write_tensorboard(result, folder)
    elif run := RunFolder.containing(result.model):
        kind = Path(result.model).suffix.replace(".", "-")  # A converted file has its own curve.
        name = re.sub(r"[^\w.-]", "_", f"evaluate-{result.data}-{result.split}{kind}")
        try:
            write_tensorboard(result, run.tensorboard / name)
        except OSError as error:  # A run folder may be somebody else's.
            _log.warning("Nothing was written for TensorBoard: %s.", error)


if __name__ == "__main__":
    sys.exit(main())
