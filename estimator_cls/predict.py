"""Label images with an export, a checkpoint, a TFLite or ONNX file, or a server.

--data may also be one image, a quoted glob, or a folder or manifest without labels.
"""

import sys

from estimator_cls import api
from estimator_cls.cli import ANY_MODEL, STDOUT, Command
from estimator_cls.support.terminal import say

__all__ = ["main"]

_command = Command("predict", __doc__)
_FLAGS = _command.flags
_command.flag("model", str, None, ANY_MODEL)
_command.data_flags()
_command.flag("server", str, None, "In place of --model: http://host:8501, or host:8500.")
_command.flag("model_name", str, "model", "The model's name on that server.")
_command.flag("output", str, None, "A .csv, .jsonl or .npz file. Default: print CSV.")
_command.flag("split", str, None, "The split to label. Default: all.")
_command.flag("top_k", int, 3, "How many of the likeliest classes a row has.")
_command.flag("batch_size", int, 32, "Images at a time.")
_command.flag("max_batches", int, None, "Stop after this many batches.")
_command.flag("logits", bool, False, "Add the uncalibrated logits to a .npz file.")
_command.flag("embeddings", bool, False, "Add the pooled features to a .npz file.")
_command.flag("layers", list, [], "Add these inner layers to a .npz file, from a checkpoint.")
_command.gpu_flag()


@_command.entry_point
def main() -> None:
    """Label the images."""
    passed_on = ("server", "model_name", "split", "top_k", "batch_size", "max_batches")
    written = api.predict(
        _FLAGS.model,
        output=STDOUT if _FLAGS.output is None else _FLAGS.output,
        config=_command.load_config(),
        **{name: _FLAGS[name].value for name in (*passed_on, "logits", "embeddings", "layers")},
    )
    if str(written.path) != STDOUT:
        say(f"Wrote {written.rows:,} rows to {written.path}")


if __name__ == "__main__":
    sys.exit(main())
