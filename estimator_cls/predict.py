"""Label images with an export, a checkpoint, a TFLite or ONNX file, or a server.

--data may also be one image, a quoted glob, or a folder or manifest without labels.
"""

import sys

from estimator_cls import api
from estimator_cls.cli import STDOUT, Command
from estimator_cls.support.terminal import say

__all__ = ["main"]

_command = Command("predict", __doc__)
_command.flags_from(api.predict)
_command.data_flags()
_command.gpu_flag()


@_command.entry_point
def main() -> None:
    """Label the images."""
    options = _command.options_for(api.predict)
    output = options.pop("output")
    written = api.predict(output=STDOUT if output is None else str(output), **options)
    if str(written.path) != STDOUT:
        say(f"Wrote {written.rows:,} rows to {written.path}")


if __name__ == "__main__":
    sys.exit(main())
