"""`export`: write a model in a format to ship."""

import dataclasses
from pathlib import Path

from estimator_cls.api.arguments import Data, Settings, build_config, optional_output
from estimator_cls.config import Config
from estimator_cls.runs.remote import editing_run
from estimator_cls.support.urls import public_path
from estimator_cls.training.export_model import ExportResult, export_model

__all__ = ["export"]


def export(
    model_dir: str | Path,
    output: str | Path | None = None,
    *,
    format: str | None = None,
    quantize: str | None = None,
    data: Data | None = None,
    config: Config | None = None,
    settings: Settings | None = None,
) -> ExportResult:
    """Write a model as a SavedModel, TFLite or ONNX.

    Args:
        model_dir: A run folder (its best model), one of its checkpoints, or an export.
        output: The file, or a SavedModel's folder of versions. The default is in the run.
        format: "saved_model", "tflite" or "onnx". The default follows `output`'s ending.
        quantize: "float16", "dynamic" or "int8".
        data: Images to check a converted file on, in place of the run's own.
        config: As for `train`.
        settings: As for `train`.

    Returns:
        What was written, and how a converted file compares with the SavedModel.

    Raises:
        InputError: The model, the format or the output cannot be used.
        RefusedError: The converted file loses too much, and was not written.
        RunError: The network cannot be converted.
    """
    config = build_config(config, settings, data, {"export.quantize": quantize})
    with (
        editing_run(model_dir, config.project.cache_dir) as model,
        optional_output(output, config) as target,
    ):
        result = export_model(model, format, target, config)
    return dataclasses.replace(result, path=public_path(result.path))
