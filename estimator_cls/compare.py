"""Say whether the model NEW is better than OLD, on images that neither was trained on.

Each is a run, an export, a checkpoint, a .tflite or a .onnx. Without --data, the images are those
of NEW's run. The status is 0 whatever the verdict; `validate --baseline --paired` is the gate.
"""

import sys
from pathlib import Path

from estimator_cls import api, atomic
from estimator_cls.cli import STDOUT, Command
from estimator_cls.errors import InputError
from estimator_cls.tables import print_parts

__all__ = ["main"]

_command = Command("compare", __doc__, "OLD NEW")
_FLAGS = _command.flags
_command.data_flags()
_command.flag("split", str, None, "The split to score, or all. Default: test, else val, else all.")
_command.flag("metric", str, None, "What decides, such as recall:CLASS. Default: accuracy or map.")
_command.flag("output", str, "compare.html", "The page of the images that were fixed and broken.")
_command.output_flag("json", "Print JSON, or with a value, write it to that file.")
_command.gpu_flag()


@_command.entry_point
def main() -> None:
    """Compare the two models, and write the page."""
    if len(_command.arguments) != 2:
        raise InputError("Give two models, the older first: estimator-cls compare OLD NEW.")
    config, outputs = _command.load_config(), {".html": Path(_FLAGS.output).expanduser()}
    if _FLAGS.json not in (None, STDOUT):
        outputs[".json"] = Path(_FLAGS.json).expanduser()
    for (suffix, path), flag in zip(outputs.items(), ("--output", "--json"), strict=False):
        if path.suffix.lower() != suffix or path.is_dir():
            raise InputError(f"{flag} must name a {suffix} file, not {path}.")
    old, new = _command.arguments
    result = api.compare(old, new, split=_FLAGS.split, metric=_FLAGS.metric, config=config)
    atomic.write_text(outputs[".html"], result.html())
    if ".json" in outputs:
        atomic.write_text(outputs[".json"], result.to_json(indent=2) + "\n")
    if _FLAGS.json == STDOUT:
        print(result.to_json(indent=2))
    else:
        print_parts([*result.tables(), f"Wrote {outputs['.html']}"])


if __name__ == "__main__":
    sys.exit(main())
