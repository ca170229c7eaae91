"""Finding the image behind an error from `tf.data`, which names none."""

import contextlib
import re
from collections.abc import Iterable, Iterator

import tensorflow as tf

from estimator_cls.data.images.preprocess import preprocess
from estimator_cls.data.images.spec import ImageSpec
from estimator_cls.data.index import Example
from estimator_cls.data.sources import read_decodable
from estimator_cls.errors import RunError, one_line

__all__ = ["naming_bad_images"]

_DECODING = re.compile(r"Decode(Jpeg|Png|Gif|WebP)|ExtractJpegShape|assertion failed")


@contextlib.contextmanager
def naming_bad_images(examples: Iterable[Example], spec: ImageSpec) -> Iterator[None]:
    """Turn a failure to read or decode one of `examples` into a `RunError` that names it."""
    try:
        yield
    except tf.errors.OpError as error:
        # Our own errors come back from tf.data's threads as text.
        if ours := re.search(r"(?:InputError|RunError): (.*)", error.message):
            raise RunError(ours[1]) from error
        for example in examples if _DECODING.search(error.message) else ():
            try:
                preprocess(read_decodable(example, spec.conversion), spec)
            except tf.errors.InvalidArgumentError as refusal:
                reason = one_line(refusal.message.strip().splitlines()[-2:][0])
                raise RunError(
                    f"TensorFlow cannot decode {example.id} in {example.source.path} ({reason}). "
                    "Save it again, or remove it."
                ) from error
        raise
