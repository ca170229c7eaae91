"""Random changes to decoded images. Each is decided by a generator that the caller seeds.

They run in Pillow and NumPy: a small image takes microseconds there, and nothing is traced.
"""

from estimator_cls.data.images.augment.image import augment_image
from estimator_cls.data.images.augment.mixing import mix_batch

__all__ = ["augment_image", "mix_batch"]
