"""Every command as a function. The commands call these, and only add their printing.

Any path may be a URL such as `s3://bucket/photos`. Each result prints as one line, has
`to_pandas()`, and shows as tables and pictures in Jupyter.
"""

from estimator_cls.analysis.compare.result import ModelComparison
from estimator_cls.analysis.evaluate.result import Evaluation
from estimator_cls.analysis.predict.label_images import PredictionFile
from estimator_cls.analysis.predict.loaded_model import Model
from estimator_cls.analysis.predict.rows import Prediction, Predictions
from estimator_cls.api.answers import compare, evaluate, load, predict, serve, watch
from estimator_cls.api.datasets import (
    Networks,
    Preview,
    Records,
    clear_cache,
    describe,
    networks,
    preview,
    records,
    sample_photos,
)
from estimator_cls.api.exports import export, shrink, validate
from estimator_cls.api.pages import Audit, HeatMaps, ReportPage, audit, explain, report
from estimator_cls.api.training import TrainResult, train
from estimator_cls.data.description import DataDescription
from estimator_cls.predictors.comparison import RefusedError
from estimator_cls.shrinking.shrink_model import NothingFitsError, ShrinkResult
from estimator_cls.training.export_model import ExportResult

__all__ = [
    "Audit",
    "DataDescription",
    "Evaluation",
    "ExportResult",
    "HeatMaps",
    "Model",
    "ModelComparison",
    "Networks",
    "NothingFitsError",
    "Prediction",
    "PredictionFile",
    "Predictions",
    "Preview",
    "Records",
    "RefusedError",
    "ReportPage",
    "ShrinkResult",
    "TrainResult",
    "audit",
    "clear_cache",
    "compare",
    "describe",
    "evaluate",
    "explain",
    "export",
    "load",
    "networks",
    "predict",
    "preview",
    "records",
    "report",
    "sample_photos",
    "serve",
    "shrink",
    "train",
    "validate",
    "watch",
]
