"""`estimator-cls train`."""

import shlex
import sys

from estimator_cls import api
from estimator_cls.cli import Command
from estimator_cls.runs.folder import RunFolder

__all__ = ["main"]

_command = Command(
    "train",
    "Train an image classifier and export it for TensorFlow Serving. Without --data, run a demo.\n"
    "The same command again resumes the run. docs/configuration.md lists the keys for --set.",
)
_command.data_flags()
for _name, _key, _help in (
    ("eval_data", "data.eval_path", "Validation images kept apart from --data."),
    ("model_dir", "project.model_dir", "The run folder. Default: runs/<data name>."),
    ("gpu", "session.gpu", "0, or 0,1, or all, or none. Default: the first GPU, if any."),
    ("preset", "train.preset", "fast, balanced or accurate. Default: balanced."),
    ("network", "model.network", "One of `estimator-cls networks`, hf://owner/name or a file."),
    ("warm_start", "train.warm_start.path", "A run, Keras file or TF1 checkpoint to start from."),
    ("trainable", "train.trainable", "auto, all, head, or layer-name prefixes. Default: auto."),
    ("image_size", "model.image_size", "The network's input: 224, or 192x256 (height first)."),
    ("batch_size", "train.batch_size", "Images per step, over all devices."),
    ("epochs", "train.epochs", "Passes over the training images."),
    ("max_steps", "train.max_steps", "The run's length in steps. A larger value continues a run."),
    ("time_budget", "train.time_budget", "Seconds to plan the training for."),
    ("seed", "train.seed", "Decides the split, weights, order and augmentation. Default: 0."),
    ("eval_every_steps", "train.eval_every_steps", "Steps between evaluations."),
    ("save_checkpoints_steps", "train.save_checkpoints_steps", "Steps between checkpoints."),
    ("patience", "train.patience", "Stop after this many evaluations without a gain; 0 never."),
):
    _command.config_flag(_name, _key, _help)
_command.config_flag("require_gpu", "session.require_gpu", "Fail without a GPU.", boolean=True)
# What people type who come from TF-Slim. The nearest spelling would mislead them.
_command.replacements = {
    "checkpoint_path": "--warm_start",
    "dataset_dir": "--data",
    "max_number_of_steps": "--max_steps",
    "model_name": "--network",
    "optimizer": "--set train.optimizer.name=",
    "train_dir": "--model_dir",
    "trainable_scopes": "--trainable",
}


@_command.entry_point
def main() -> None:
    """Train, and print the results."""
    result = api.train(config=_command.load_config())
    summary = result.summary

    def scores(metrics: dict[str, float], split: str) -> str:
        values = "  ".join(f"{name} {value:.4f}" for name, value in sorted(metrics.items()))
        return f"{values}  ({summary['examples'][split]:,} images)"

    rows = {
        "Best step": f"{summary['best']['step']} of {summary['steps']}",
        "Validation": scores(summary["best"]["metrics"], "val"),
        "Test": summary["test"] and scores(summary["test"], "test"),
        "Best export": result.best_export,
        "Final export": result.final_export,
        "TFLite file": result.edge_files.get("tflite"),
        "ONNX file": result.edge_files.get("onnx"),
        "Report": report if (report := RunFolder(result.model_dir).report_file).exists() else None,
        "Next": f"estimator-cls serve --model {shlex.quote(str(result.model_dir))}",
    }
    print("\n".join(f"{name + ':':14}{value}" for name, value in rows.items() if value))


if __name__ == "__main__":
    sys.exit(main())
