"""`estimator-cls NAME` runs the command in the module `estimator_cls.NAME`."""

import importlib
import sys
from collections.abc import Sequence

from estimator_cls.errors import did_you_mean

__all__ = ["main"]

_COMMANDS = {
    "describe": "Say how a data set is read, or where a model came from",
    "review": "Label photos and correct labels in a page",
    "train": "Train a classifier and export it for TensorFlow Serving",
    "validate": "Check that an export will work on the server; a gate for CI",
    "serve": "Serve exports over TensorFlow Serving's REST and gRPC protocols",
    "monitor": "Say whether new photos have shifted from those that a model was tested on",
    "evaluate": "Score an export, a run or a checkpoint on labelled images",
    "compare": "Say whether one model is better than another, on images that neither has seen",
    "predict": "Label images, to CSV, JSON Lines or .npz",
    "export": "Write a checkpoint as a SavedModel, TFLite or ONNX, quantised or not",
    "shrink": "Find the most accurate model within a budget of size or latency",
    "report": "Write a run's report.html, with an audit of its data",
    "audit": "Find likely label errors, duplicates, leaks and outliers",
    "explain": "Draw where in each image the model found its answer",
    "networks": "List the networks",
    "preview": "Draw training images beside their augmented forms",
    "records": "Write any data set as sharded TFRecords",
    "sample_photos": "Draw pictures of washers, to try the commands without any data",
    "clear_cache": "Delete the cache that runs share",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that the first argument names, and return its exit status."""
    name, *arguments = list(sys.argv[1:] if argv is None else argv) or [""]
    if name in _COMMANDS:
        return int(importlib.import_module(f"estimator_cls.{name}").main(arguments))
    rows = "".join(f"\n  {command:15}{summary}" for command, summary in _COMMANDS.items())
    usage = f"usage: estimator-cls COMMAND [flags]\n{rows}\n\nEach command has its own --help."
    if name in ("-h", "--help", "help"):
        print(usage)
        return 0
    if name:
        print(f"Error: unknown command {name}.{did_you_mean(name, _COMMANDS)}", file=sys.stderr)
    print(usage, file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main())
