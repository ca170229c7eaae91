"""Say whether new photos, or their mix of classes, have shifted from a model's held-out images.

The status is 1 if they have, and else 0.
"""

import json
import sys

from estimator_cls import api
from estimator_cls.api.arguments import check_ending
from estimator_cls.cli import STDOUT, Command
from estimator_cls.data.layout import some
from estimator_cls.storage.staging import deliver_text
from estimator_cls.support.tables import print_parts

__all__ = ["main"]

_NAMED_PHOTOS = 2
_command = Command("monitor", __doc__)
_FLAGS = _command.flags
_command.flags_from(api.monitor)
_FLAGS.set_default("output", "monitor.html")
_command.data_flags()
_command.output_flag("json", "Print JSON, or with a value, write it to that file.")
_command.gpu_flag()


@_command.entry_point
def main() -> int:
    """Compare the photos, and write the page."""
    options = _command.options_for(api.monitor)
    if _FLAGS.json not in (None, STDOUT):
        check_ending(_FLAGS.json, (".json",), "--json")
    result = api.monitor(**options)
    found = result.to_dict()
    if _FLAGS.json == STDOUT:
        print(json.dumps(found, indent=2))
        return int(result.shifted)
    if _FLAGS.json:
        cache_dir = options["config"].project.cache_dir
        deliver_text(_FLAGS.json, json.dumps(found, indent=2) + "\n", cache_dir)
    lines = [result.sentence()]
    for shift in found["shifts"]:
        examples = some(shift["examples"][:_NAMED_PHOTOS])
        lines.append(
            f"  {shift['measure']}: {shift['sentence']}" + f" See {examples}." * bool(examples)
        )
    print_parts([*lines, f"Wrote {_FLAGS.output}"])
    return int(result.shifted)


if __name__ == "__main__":
    sys.exit(main())
