"""Reading labelled images in any layout into one index.

Importing this package does not import TensorFlow; `preprocess` and `inputs` do.
"""

from estimator_cls.data.index import DataIndex, Example, Skipped
from estimator_cls.data.loading import load_data, load_training_data
from estimator_cls.data.sources import read_encoded

__all__ = ["DataIndex", "Example", "Skipped", "load_data", "load_training_data", "read_encoded"]
