"""What a format must say and do, so that every command can write and read its files."""

from __future__ import annotations

import abc
import importlib.util
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from estimator_cls.errors import InputError

if TYPE_CHECKING:
    import numpy as np

    from estimator_cls.formats.frozen_graph import FrozenGraph

__all__ = [
    "BY_CLASS",
    "FAST_INT8",
    "INPUT",
    "LABELS_TEXT",
    "OUTPUT",
    "WEIGHTS_ONLY",
    "Calibration",
    "FileFormat",
    "Format",
    "Runner",
]

# The names of every file's input and of its first output.
INPUT, OUTPUT = "image", "probabilities"
# The outputs that have a column for each class, and the text in which a file names those.
BY_CLASS, LABELS_TEXT = (OUTPUT, "predicted"), "labels.txt"

# A format may offer two more kinds of int8, which no user asks for by name.
# 8-bit weights with float32 arithmetic. `shrink` gives it to a frozen network.
WEIGHTS_ONLY = "int8 weights"
# One range for all of a transformer's tokens: faster and less exact. `shrink` tries it for latency.
FAST_INT8 = "fast int8"

# Gives training images, from which `int8` takes its ranges: each a float32 [1, height, width, 3].
Calibration = Callable[[], Iterable["np.ndarray"]]
# From one image, a float32 [1, height, width, 3], to each of the graph's outputs by its name.
Runner = Callable[["np.ndarray"], dict[str, "np.ndarray"]]


class Format:
    """What commands need to know of any format, whether it is one file or a folder."""

    # As `--format` and `export.exporters` take it.
    name: ClassVar[str]
    # As messages show it.
    title: ClassVar[str]
    # How its files' names end, with the dot. Empty for a folder.
    suffix: ClassVar[str]
    # Besides float32: any of "float16", "dynamic", "int8", `WEIGHTS_ONLY` and `FAST_INT8`.
    quantizations: ClassVar[tuple[str, ...]] = ()


class FileFormat(Format, abc.ABC):
    """A format that keeps a model in one file, which is converted from a SavedModel.

    Every command imports the registry, even for `--help`. So a subclass imports TensorFlow and its
    own libraries inside its methods, and not at the top of its file.
    """

    # Whether `WEIGHTS_ONLY` takes the place of an `int8` file that loses too much. It must not
    # where such a file may be meant for an accelerator that has only integers.
    int8_falls_back: ClassVar[bool] = False
    # The name of what runs its files, for messages.
    runtime: ClassVar[str]
    # The modules that running a file imports, the further ones that writing a file imports, and
    # the extra of this package that installs them.
    runtime_packages: ClassVar[tuple[str, ...]] = ()
    converter_packages: ClassVar[tuple[str, ...]] = ()
    extra: ClassVar[str] = "edge"
    # Whether its `int8` uses the ranges that quantisation-aware training has learnt.
    takes_learnt_ranges: ClassVar[bool] = False

    def __init__(self) -> None:
        missing = [key for key in ("name", "title", "suffix", "runtime") if not hasattr(self, key)]
        if missing:
            raise TypeError(f"The format {type(self).__name__} must state {', '.join(missing)}.")

    @abc.abstractmethod
    def convert(self, graph: FrozenGraph, quantize: str | None, calibration: Calibration) -> bytes:
        """Return a file's content, with a float32 input and the graph's outputs.

        `quantize` is None or one of `quantizations`. The caller explains any exception to the user.
        """

    @abc.abstractmethod
    def with_texts(self, content: bytes, texts: Mapping[str, str]) -> bytes:
        """Return a file's content with these named texts in it, in place of any that it had."""

    @abc.abstractmethod
    def read_text(self, path: Path, name: str) -> str | None:
        """Read a text that `with_texts` stored. Return None if the file lacks it or is damaged."""

    @abc.abstractmethod
    def load(self, content: bytes, threads: int) -> Runner:
        """Load a file's content, with or without its texts. One thread at a time runs it."""

    def largest_weight(self, quantize: str) -> int:
        """Return the largest whole number that a quantised kernel holds."""
        return 127

    @property
    def file_name(self) -> str:
        """The name of its file in a version's folder."""
        return f"model{self.suffix}"

    def require_packages(self, *, writing: bool = False) -> None:
        """Raise `InputError` if a package that runs its files, or writes them, is missing."""
        for package in self.runtime_packages + (self.converter_packages if writing else ()):
            if importlib.util.find_spec(package) is None:
                raise InputError(
                    f"A {self.suffix} file needs {package}. Install the "
                    f"{self.extra} extra: pip install 'estimator-cls[{self.extra}]'."
                )
