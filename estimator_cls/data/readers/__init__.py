"""One reader per layout, and the choice among them."""

from estimator_cls.data.readers.detect import data_name, data_path, read_listing

__all__ = ["data_name", "data_path", "read_listing"]
