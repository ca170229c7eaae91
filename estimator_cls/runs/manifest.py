"""The manifest and the label file that an export carries in `assets.extra`."""

import contextlib
import json
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NotRequired, Self, TypedDict, TypeVar, cast

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from estimator_cls.errors import InputError, check_format_version, counted
from estimator_cls.runs.findings import Finding
from estimator_cls.support import atomic

__all__ = [
    "FEWEST_OBJECTS",
    "LABELS_FILE",
    "MANIFEST_FILE",
    "SPLIT_WORDS",
    "TRAINED_ON_FILE",
    "Figures",
    "Manifest",
    "ModelInfo",
    "Origin",
    "Sample",
    "Spread",
    "TargetInfo",
    "UsualImages",
    "installed_versions",
    "labels_text",
    "parse_manifest",
    "read_label_file",
    "read_labels",
    "read_manifest",
    "write_labels",
    "write_manifest",
]

_FORMAT_VERSION = 2
MANIFEST_FILE = Path("assets.extra/manifest.json")
LABELS_FILE = Path("assets.extra/labels.txt")
TRAINED_ON_FILE = Path("assets.extra/trained_on.json")
_EXPORT_AGAIN = "Export the model again with estimator-cls."
# A figure from fewer objects is too uncertain to judge a model by.
FEWEST_OBJECTS = 30
# What a sentence calls each split's images. `data` stands for those that a gate is given.
SPLIT_WORDS = {"train": "training", "val": "validation", "test": "test", "data": "given"}


def installed_versions(*packages: str) -> dict[str, str]:
    """The versions of this project, TensorFlow, Keras and any other installed `packages`."""
    versions = {}
    for package in ("estimator-cls", "tensorflow", "tensorflow-cpu", "keras", *packages):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


class TargetInfo(TypedDict):
    """A target, its threshold, and what that did on held-out images."""

    kind: str
    level: float
    classes: list[str]
    confidence: float
    threshold: float
    positives: int
    negatives: int
    hits: int
    false_alarms: int
    # Whether those images show that the level holds, and how many that takes at the least.
    promised: bool
    fewest_images: int
    # How many objects the positives show, and how many independent trials they are worth. A
    # manifest of format 1 has neither.
    objects: NotRequired[int]
    trials: NotRequired[int]


class ModelInfo(TypedDict, total=False):
    """What a classifier's manifest has under `model`."""

    network: str
    network_revision: str
    head: str
    image_size: list[int]
    multi_label: bool
    ap_method: str
    # The fields of an `ImageSpec`.
    preprocessing: dict[str, Any]
    # What the default signature calls its input, and each output by its standard name.
    input_name: str
    output_names: dict[str, str]
    temperature: float
    thresholds: list[float]
    # A single-label model answers one of these classes when they together reach the threshold.
    positive_ids: list[int]
    positive_threshold: float
    rate_targets: list[TargetInfo]
    # The share of ordinary images that are `unknown`. Without it, there is no such output.
    unknown_rate: float
    # The class of sound parts. Every other class of the data counts as `defective`.
    good: str
    # Whether its answer has a `peak`, and the side in the input of the patch that this points at.
    has_peak: bool
    patch_size: int
    # The head was fitted on the run's validation images too, so they cannot judge it.
    learnt_validation: bool


class Sample(BaseModel):
    """The images on which some figures were measured."""

    split: str
    images: int
    # Shots of one object, and members of one group, count once.
    objects: int
    # The same for the same images with the same labels. None if they are not known.
    fingerprint: str | None
    unscored_classes: list[str]

    def __str__(self) -> str:
        images = counted(self.images, f"{SPLIT_WORDS[self.split]} image".removeprefix("given "))
        return images + f" of {counted(self.objects, 'object')}" * (self.objects < self.images)


class Figures(BaseModel):
    """The metrics that a gate judges: the test split's if there is one, else validation's."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    sample: Sample
    metrics: dict[str, float]


class Spread(BaseModel):
    """Some values of a measure, each with how many of the objects lie below or above it."""

    objects: int
    below: list[tuple[float, int]]
    above: list[tuple[float, int]]


class UsualImages(BaseModel):
    """What `monitor` compares new images with: a summary of a held-out split's objects."""

    split: str
    objects: int
    # How many of them were given each class.
    class_counts: list[int]
    spreads: dict[str, Spread]
    # Images whose layouts are closer than this count as one scene.
    scene_distance: float


class Origin(BaseModel):
    """The run that made a model. It holds no path and no address."""

    # The name of the run's folder.
    run: str
    # The same for the same classes, and the same images with the same labels in the same splits.
    data_fingerprint: str | None
    # For training and validation together.
    images: int
    # The settings that differ from their declared defaults, whether the run or its user chose them.
    recipe: dict[str, Any]


class Manifest(BaseModel):
    """Where an export came from. `model` is free-form: each kind of model fills it as it needs."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    format_version: int = _FORMAT_VERSION
    # The same for everything that is made from one checkpoint. A manifest of format 1 has none.
    id: str | None = None
    origin: Origin | None = None
    step: int = 0
    # Those of the step's evaluation, by which it was chosen.
    metrics: dict[str, float] = Field(default_factory=dict)
    figures: Figures | None = None
    usual: UsualImages | None = None
    findings: list[Finding] = Field(default_factory=list)
    versions: dict[str, str] = Field(default_factory=installed_versions)
    model: dict[str, Any] = Field(default_factory=dict)

    @property
    def info(self) -> ModelInfo:
        """The `model` notes, typed as a classifier fills them."""
        return cast(ModelInfo, self.model)

    def assessed(self, findings: Sequence[Finding], figures: Figures | None) -> Self:
        """Copy the manifest with these findings and figures, in the present format."""
        fields = {"format_version": _FORMAT_VERSION, "findings": list(findings), "figures": figures}
        return self.model_copy(update=fields)


_Kind = TypeVar("_Kind", bound=Manifest)


def write_manifest(export_dir: str | Path, manifest: Manifest) -> None:
    """Write an export's manifest."""
    atomic.write_text(Path(export_dir) / MANIFEST_FILE, manifest.model_dump_json(indent=2) + "\n")


def read_manifest(export_dir: str | Path) -> Manifest:
    """Read an export's manifest. Raise `InputError` if it is missing or damaged."""
    path = Path(export_dir) / MANIFEST_FILE
    return parse_manifest(_read_text(path), path, Manifest)


def parse_manifest(text: str, path: Path | str, kind: type[_Kind]) -> _Kind:
    """Check and parse a manifest of some `kind`. `path` names it in errors."""
    try:
        fields = json.loads(text)
        if isinstance(fields, dict) and "format_version" in fields:
            # First, as a newer format may have changed any other field.
            check_format_version(path, fields["format_version"], _FORMAT_VERSION)
        return kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"])) or "top level"
        raise InputError(f"{path}: {key}: {first['msg']}. Export the model again.") from error
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not JSON ({error}). Export the model again.") from error


def labels_text(names: Sequence[str]) -> str:
    """The content of a label file: the class names in index order, one a line."""
    for name in names:
        if "\n" in name or "\r" in name:
            raise InputError(f"The class name {name!r} holds a line break. Rename the class.")
    return "".join(f"{name}\n" for name in names)


def read_label_file(path: Path, remedy: str) -> list[str]:
    """Read what `labels_text` gave. `remedy` ends the error if the file cannot be read."""
    text = _read_text(path, remedy)
    # Not splitlines(): it also breaks at characters that a class name may hold.
    return text.removesuffix("\n").split("\n") if text else []


def write_labels(export_dir: str | Path, names: Sequence[str]) -> None:
    """Write an export's class names."""
    atomic.write_text(Path(export_dir) / LABELS_FILE, labels_text(names))


def read_labels(export_dir: str | Path) -> list[str]:
    """Read an export's class names, in index order."""
    return read_label_file(Path(export_dir) / LABELS_FILE, _EXPORT_AGAIN)


def _read_text(path: Path, remedy: str = _EXPORT_AGAIN) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except FileNotFoundError:
        raise InputError(f"{path} is missing. {remedy}") from None
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {path} ({error}). {remedy}") from error
