"""Label images with an export, a checkpoint, a TFLite or ONNX file, or a server.

--data may also be one image, a quoted glob, or a folder or manifest without labels.
"""

import sys
from collections.abc import Sequence

from absl import flags

from estimator_cls import api
from estimator_cls.cli import ANY_MODEL, STDOUT, Command

__all__ = ["main"]

_command = Command("predict", __doc__)
_FLAGS = _command.flags
_command.flag(flags.DEFINE_string, "model", None, ANY_MODEL)
_command.data_flags()
for _define, _name, _default, _help in (
    (flags.DEFINE_string, "server", None, "In place of --model: http://host:8501, or host:8500."),
    (flags.DEFINE_string, "model_name", "model", "The model's name on that server."),
    (flags.DEFINE_string, "output", None, "A .csv, .jsonl or .npz file. Default: print CSV."),
    (flags.DEFINE_string, "split", None, "The split to label. Default: all."),
    (flags.DEFINE_integer, "top_k", 3, "How many of the likeliest classes a row has."),
    (flags.DEFINE_integer, "batch_size", 32, "Images at a time."),
    (flags.DEFINE_integer, "max_batches", None, "Stop after this many batches."),
    (flags.DEFINE_bool, "logits", False, "Add the uncalibrated logits to a .npz file."),
    (flags.DEFINE_bool, "embeddings", False, "Add the pooled features to a .npz file."),
    (flags.DEFINE_list, "layers", [], "Add these inner layers to a .npz file, from a checkpoint."),
):
    _command.flag(_define, _name, _default, _help)
_command.gpu_flag()


def _predict() -> None:
    passed_on = ("server", "model_name", "split", "top_k", "batch_size", "max_batches")
    written = api.predict(
        _FLAGS.model,
        output=STDOUT if _FLAGS.output is None else _FLAGS.output,
        config=_command.load_config(),
        **{name: _FLAGS[name].value for name in (*passed_on, "logits", "embeddings", "layers")},
    )
    if str(written.path) != STDOUT:
        print(f"Wrote {written.rows:,} rows to {written.path}")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with `argv`, or the program's arguments, and return its exit status."""
    return _command.run(_predict, argv)


if __name__ == "__main__":
    sys.exit(main())
