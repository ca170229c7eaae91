"""Checks that an export will load, and answer the same, on TensorFlow Serving."""

from estimator_cls.gate.options import ValidationOptions
from estimator_cls.gate.report import CheckResult, Report
from estimator_cls.gate.runner import CHECK_NAMES, validate_export

__all__ = ["CHECK_NAMES", "CheckResult", "Report", "ValidationOptions", "validate_export"]
