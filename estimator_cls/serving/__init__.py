"""Run, check and serve exports the way TensorFlow Serving does.

Importing this package does not import TensorFlow; the modules that need it do.
"""

from typing import TYPE_CHECKING

from estimator_cls.predictors.status import ServingError, StatusCode

if TYPE_CHECKING:
    from estimator_cls.serving.client import Client

__all__ = ["Client", "ServingError", "StatusCode"]


def __getattr__(name: str) -> object:
    # Lazily, so that loading an export does not import the client's image converters.
    if name == "Client":
        from estimator_cls.serving.client import Client

        return Client
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
