"""Write a run's best model, or any of its checkpoints, as a SavedModel, TFLite or ONNX.

A converted file is scored in its own runtime on the run's validation images, and is refused, with
status 1, if it loses too much. --data replaces the run's own images. --target_recall and its
like move the decision without training again.
"""

import sys

from estimator_cls import api
from estimator_cls.cli import Command
from estimator_cls.errors import InputError
from estimator_cls.formats.registry import FILE_FORMATS
from estimator_cls.metrics.operating_points import target_in_words
from estimator_cls.support.terminal import say

__all__ = ["main"]

_command = Command("export", __doc__)
_FLAGS = _command.flags
for _name, _help in (
    ("model_dir", "A run folder (its best model), <run>/checkpoints/<step>, or an export."),
    (
        "format",
        f"saved_model, {', '.join(FILE_FORMATS)}. Default: as --output ends, else saved_model.",
    ),
    ("output", "The file, or a SavedModel's folder of versions. Default: in <run>/export."),
):
    _command.flag(_name, str, None, _help)
for _name, _key, _help in (
    ("quantize", "export.quantize", "float16, dynamic or int8. Default: none."),
    ("max_accuracy_drop", "export.max_accuracy_drop", "Points that it may lose. Default: 1."),
    ("eval_data", "data.eval_path", "Validation images kept apart from --data."),
):
    _command.config_flag(_name, _key, _help)
_command.decision_flags()
_command.gpu_flag()
_command.data_flags()


@_command.entry_point
def main() -> None:
    """Export the model, and show how a converted file compares."""
    if not _FLAGS.model_dir:
        raise InputError("Give --model_dir: a run folder, or one of its checkpoints or exports.")
    config = _command.load_config()
    result = api.export(_FLAGS.model_dir, _FLAGS.output, format=_FLAGS.format, config=config)
    if result.comparison:
        say(result.comparison.table())
    for target in result.rate_targets:
        say(f"Target {target_in_words(target)}")
    for finding in result.findings:
        say(f"Finding: {finding}")
    say(f"Wrote step {result.step} to {result.path}")


if __name__ == "__main__":
    sys.exit(main())
