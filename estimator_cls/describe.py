"""`estimator-cls describe`: see how a data set is understood, or where a model came from."""

import json
import sys

from estimator_cls import api
from estimator_cls.cli import STDOUT, Command
from estimator_cls.errors import InputError
from estimator_cls.storage.staging import deliver_text
from estimator_cls.support.tables import print_parts
from estimator_cls.support.terminal import say

__all__ = ["main"]

_command = Command(
    "describe",
    "Say how data is read: its layout, splits and classes, and what is left out. Or say where a "
    "model came from.",
)
_FLAGS = _command.flags
_command.data_flags()
_command.flags_from(api.describe)
_command.output_flag("json", "Print JSON, or with a value, write it to that file.")


@_command.entry_point
def main() -> None:
    """Print the description."""
    options = _command.options_for(api.describe)
    if _FLAGS.model and _FLAGS.data:
        raise InputError("Give either --data or --model.")
    found = api.describe(**options)
    text = json.dumps(found.to_json(), indent=2, ensure_ascii=_FLAGS.json == STDOUT)
    if _FLAGS.json == STDOUT:
        say(text)
    else:
        print_parts(found.parts())
        if _FLAGS.json:
            deliver_text(_FLAGS.json, f"{text}\n", options["config"].project.cache_dir)
    if isinstance(found, api.DataDescription) and found.error:
        raise InputError(found.error)


if __name__ == "__main__":
    sys.exit(main())
