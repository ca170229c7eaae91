"""Write a run's best model, or any of its checkpoints, as a SavedModel, TFLite or ONNX.

A converted file is scored in its own runtime on the run's validation images, and is refused, with
status 1, if it loses too much. --data replaces the run's own images. --target_recall and its
like move the decision without training again.
"""

import sys

from estimator_cls import api
from estimator_cls.cli import Command
from estimator_cls.formats.registry import FILE_FORMATS
from estimator_cls.metrics.operating_points import target_in_words
from estimator_cls.support.terminal import say

__all__ = ["main"]

_command = Command("export", __doc__)
_command.flag(
    "format",
    str,
    None,
    f"One of saved_model, {', '.join(FILE_FORMATS)}. Default: as --output ends, else saved_model.",
)
_command.config_flag("quantize", "export.quantize", "float16, dynamic or int8. Default: none.")
_command.flags_from(api.export)
_command.config_flag(
    "max_accuracy_drop", "export.max_accuracy_drop", "Points that it may lose. Default: 1."
)
_command.config_flag("eval_data", "data.eval_path", "Validation images kept apart from --data.")
_command.decision_flags()
_command.gpu_flag()
_command.data_flags()


@_command.entry_point
def main() -> None:
    """Export the model, and show how a converted file compares."""
    result = api.export(**_command.options_for(api.export))
    if result.comparison:
        say(result.comparison.table())
    for target in result.rate_targets:
        say(f"Target {target_in_words(target)}")
    for finding in result.findings:
        say(f"Finding: {finding}")
    say(f"Wrote step {result.step} to {result.path}")


if __name__ == "__main__":
    sys.exit(main())
