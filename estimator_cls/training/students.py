"""What a run takes over from the run that it is made from, such as a student from its teacher."""

from collections.abc import Sequence
from pathlib import Path

from estimator_cls.config import Config, DataConfig, load_config
from estimator_cls.config.loading import Settings, keys_in
from estimator_cls.config.scopes import Scope
from estimator_cls.data.index import DataIndex, Example
from estimator_cls.data.layout import some
from estimator_cls.data.loading import load_unlabelled
from estimator_cls.errors import InputError
from estimator_cls.runs.folder import RunFolder
from estimator_cls.runs.manifest import read_labels, read_manifest
from estimator_cls.runs.model_paths import find_export
from estimator_cls.support.outputs import reading
from estimator_cls.support.urls import Location, is_missing, resolved
from estimator_cls.training.resume import carried_settings, stated_settings

__all__ = [
    "check_teacher",
    "task_settings",
    "unlabelled_images",
    "with_teachers_task",
]


def task_settings(run: RunFolder) -> Settings:
    """Pick the settings that another model for the same task shares with a run."""
    shared = keys_in(Scope.TASK)
    return {key: value for key, value in carried_settings(run).items() if key in shared}


def with_teachers_task(config: Config, run: RunFolder) -> Config:
    """Lay the settings of a student, whose `run` has not started, over its teacher's."""
    train = config.train
    if run.started:
        return config
    if not train.teacher:
        if train.unlabelled:
            raise InputError("--unlabelled needs a --teacher to label the images. Give a run.")
        return config
    if train.folds:
        raise InputError("The teacher has seen every fold, which flatters them. Drop --folds.")
    if train.trainable == ("head",):
        raise InputError("A teacher has little to teach a head alone. Drop --trainable head.")
    find_export(train.teacher)
    names_data = config.data.path or config.plugins.input
    teacher = RunFolder.containing(train.teacher)
    if teacher is None:
        if names_data:
            return config
        raise InputError(f"{train.teacher} is in no run folder, so it has no data. Pass --data.")
    if run.path.resolve() == teacher.path.resolve():
        raise InputError(f"--teacher {train.teacher} is this run. Give a new --model_dir.")
    inherited, stated = task_settings(teacher), stated_settings(config)
    teachers_data: Location | None = inherited["data.path"]
    same_data = (
        teachers_data and config.data.path and resolved(teachers_data) == resolved(config.data.path)
    )
    if names_data and not same_data:
        source_keys = keys_in(Scope.DATA_SOURCE)
        inherited = {key: value for key, value in inherited.items() if key not in source_keys}
    decision = teacher.read_config().decision.changed_by(config.decision).model_dump()
    stated |= {f"decision.{key}": value for key, value in decision.items()}
    return load_config(overrides=stated, base=load_config(overrides=inherited))


def check_teacher(teacher: Path, index: DataIndex) -> None:
    """Refuse a teacher whose classes, or whose kind of labels, are not the data's."""
    export = find_export(teacher)
    differing = sorted({*read_labels(export)} ^ {*index.class_names})
    if differing:
        raise InputError(
            f"Only one of --teacher {teacher} and the data has the classes {some(differing)}. "
            "Give data with the teacher's classes, or train a teacher on this data."
        )
    if bool(read_manifest(export).info.get("multi_label")) != index.multi_label:
        raise InputError(
            f"Only one of --teacher {teacher} and the data is multi-label. Train a teacher on "
            "this data."
        )


def unlabelled_images(config: Config, index: DataIndex) -> Sequence[Example]:
    """Read the images of `train.unlabelled`, if it is set."""
    path = config.train.unlabelled
    if not path:
        return ()
    if is_missing(path):
        raise InputError(f"--unlabelled {path} does not exist. Give a folder of images.")
    reading("the unlabelled images", path)
    kept = {name: getattr(config.data, name) for name in ("threads", "max_megapixels", "bands")}
    data = DataConfig(path=path, **kept)
    return load_unlabelled(data, config.project.cache_dir, index.conversion)
