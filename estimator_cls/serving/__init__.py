"""Run, check and serve exports the way TensorFlow Serving does.

Importing this package does not import TensorFlow; the modules that need it do.
"""

from estimator_cls.predictors.status import ServingError, StatusCode
from estimator_cls.serving.client import Client

__all__ = ["Client", "ServingError", "StatusCode"]
