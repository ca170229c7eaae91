"""Say whether the model NEW is better than OLD, on images that neither has seen.

Each is a run, an export, a checkpoint, a .tflite or a .onnx. Without --data, the images are those
of NEW's run. The status is 0 whatever the verdict; `validate --baseline --paired` is the gate.
"""

import sys

from estimator_cls import api
from estimator_cls.api.arguments import check_ending
from estimator_cls.cli import STDOUT, Command
from estimator_cls.errors import InputError
from estimator_cls.storage.staging import deliver_text
from estimator_cls.support.tables import print_parts
from estimator_cls.support.terminal import say

__all__ = ["main"]

_command = Command("compare", __doc__, "OLD NEW")
_FLAGS = _command.flags
_command.flags_from(api.compare, skip=("old", "new"))
_FLAGS.set_default("output", "compare.html")
_command.data_flags()
_command.output_flag("json", "Print JSON, or with a value, write it to that file.")
_command.gpu_flag()


@_command.entry_point
def main() -> None:
    """Compare the two models, and write the page."""
    if len(_command.arguments) != 2:
        raise InputError("Give two models, the older first: estimator-cls compare OLD NEW.")
    old, new = _command.arguments
    options = _command.options_for(api.compare)
    json_file = None if _FLAGS.json == STDOUT else _FLAGS.json
    if json_file is not None:
        check_ending(json_file, (".json",), "--json")
    result = api.compare(old, new, **options)
    if json_file:
        cache_dir = options["config"].project.cache_dir
        deliver_text(json_file, result.to_json(indent=2) + "\n", cache_dir)
    if _FLAGS.json == STDOUT:
        say(result.to_json(indent=2))
    else:
        print_parts([*result.tables(), f"Wrote {_FLAGS.output}"])


if __name__ == "__main__":
    sys.exit(main())
