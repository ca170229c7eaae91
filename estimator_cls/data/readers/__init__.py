"""The readers of each layout, and the rule that takes one reading of the data or stops."""

from estimator_cls.data.readers.detect import all_readings, data_name, data_path, read_listing

__all__ = ["all_readings", "data_name", "data_path", "read_listing"]
