"""Every command as a function. The commands call these, and only add their printing.

Any path may be a URL such as `s3://bucket/photos`. Each result prints as one line, has
`to_pandas()`, and shows as tables and pictures in Jupyter.
"""

from estimator_cls.analysis.compare.result import ModelComparison
from estimator_cls.analysis.evaluate.result import Evaluation
from estimator_cls.analysis.model_description import ModelDescription
from estimator_cls.analysis.monitor.result import Drift
from estimator_cls.analysis.predict.label_images import PredictionFile
from estimator_cls.analysis.predict.loaded_model import Model
from estimator_cls.analysis.predict.rows import Prediction, Predictions
from estimator_cls.api.audit import Audit, audit
from estimator_cls.api.clear_cache import clear_cache
from estimator_cls.api.compare import compare
from estimator_cls.api.describe import describe
from estimator_cls.api.evaluate import evaluate, watch
from estimator_cls.api.explain import HeatMaps, explain
from estimator_cls.api.export import export
from estimator_cls.api.load import load
from estimator_cls.api.monitor import monitor
from estimator_cls.api.networks import Networks, networks
from estimator_cls.api.predict import predict
from estimator_cls.api.preview import Preview, preview
from estimator_cls.api.records import Records, records
from estimator_cls.api.report import ReportPage, report
from estimator_cls.api.review import review
from estimator_cls.api.sample_photos import sample_photos
from estimator_cls.api.serve import serve
from estimator_cls.api.shrink import shrink
from estimator_cls.api.train import TrainResult, train
from estimator_cls.api.validate import validate
from estimator_cls.data.description import DataDescription
from estimator_cls.predictors.comparison import RefusedError
from estimator_cls.shrinking.shrink_model import NothingFitsError, ShrinkResult
from estimator_cls.training.export_model import ExportResult

# `api.train` is the function, not its module: each import above rebinds the module's name.
__all__ = [
    "Audit",
    "DataDescription",
    "Drift",
    "Evaluation",
    "ExportResult",
    "HeatMaps",
    "Model",
    "ModelComparison",
    "ModelDescription",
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
    "monitor",
    "networks",
    "predict",
    "preview",
    "records",
    "report",
    "review",
    "sample_photos",
    "serve",
    "shrink",
    "train",
    "validate",
    "watch",
]
