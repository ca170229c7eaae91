"""Measures new photos with a model, and compares them with its usual ones."""

import dataclasses
import logging
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from estimator_cls.analysis.monitor.result import Drift, ShownShift
from estimator_cls.config import Config, DataConfig
from estimator_cls.data.images.appearance import Appearances, appearances_of
from estimator_cls.data.index import Example
from estimator_cls.data.layout import some
from estimator_cls.data.loading import load_unlabelled
from estimator_cls.data.readers import data_name, data_path
from estimator_cls.data.sampling import spread
from estimator_cls.errors import InputError, counted
from estimator_cls.metrics import drift
from estimator_cls.metrics.scores import Scores
from estimator_cls.predictors.interface import Predictor
from estimator_cls.predictors.labelled import score_examples
from estimator_cls.predictors.opening import open_predictor
from estimator_cls.runs.manifest import SPLIT_WORDS, UsualImages
from estimator_cls.runs.model_paths import StoredModel
from estimator_cls.serving.capture import read_record
from estimator_cls.support.urls import Location
from estimator_cls.training.labelled_data import training_data

__all__ = ["monitor_photos"]

_log = logging.getLogger(__name__)
# So many photos are searched for runs of frames, and so many scenes go through the model.
_MOST_PHOTOS, _MOST_SCENES = 2000, 300
_SHOWN_PHOTOS = 12


class _Measured(NamedTuple):
    examples: Sequence[Example]
    looks: np.ndarray
    scores: Scores


def _fair_sample(
    data: DataConfig, model_name: str | None, predictor: Predictor, config: Config
) -> Sequence[Example]:
    """List some photos. Of captured ones, only the newest that were drawn at random count."""
    examples = load_unlabelled(data, config.project.cache_dir, predictor.conversion)
    records = {e: record for e in examples if (record := read_record(e.source.path))}
    if not records:
        return examples
    names = sorted({record.model for record in records.values()})
    if model_name not in names and (model_name or len(names) > 1):
        raise InputError(f"{data.path} has photos of {some(names)}. Give one as --model_name.")
    drawn = [e for e, r in records.items() if r.random and r.model == (model_name or names[0])]
    if not drawn:
        raise InputError(f"{data.path} has no photo that was drawn at random yet. Capture more.")
    drawn = sorted(drawn, key=lambda example: records[example].time)[-_MOST_SCENES:]
    first, last = (f"{records[drawn[at]].time:%Y-%m-%d %H:%M}" for at in (0, -1))
    amount = f"{len(drawn):,} of {counted(len(records), 'captured photo')}"
    _log.info("Judging the %s that were drawn at random, from %s to %s UTC.", amount, first, last)
    return drawn


def _scenes(
    examples: Sequence[Example], seen: Appearances, distance: float, predictor: Predictor
) -> _Measured:
    """Run the model on one photo of each scene."""
    scenes = drift.one_for_each_scene(seen.layouts, distance)
    scenes = scenes[spread(len(scenes), _MOST_SCENES)]
    chosen = [examples[at] for at in scenes]
    # Scoring takes labels, and nothing here reads them.
    labelled = [dataclasses.replace(e, label_names=predictor.class_names[:1]) for e in chosen]
    return _Measured(chosen, seen.looks[scenes], score_examples(predictor, labelled, "Answering"))


def _looked_at(
    examples: Sequence[Example], predictor: Predictor
) -> tuple[Sequence[Example], Appearances]:
    examples = [examples[at] for at in spread(len(examples), _MOST_PHOTOS)]
    return examples, appearances_of(examples, (predictor.spec.height, predictor.spec.width))


def _usual(split: str, examples: Sequence[Example], predictor: Predictor) -> UsualImages:
    examples, seen = _looked_at(examples, predictor)
    distance = drift.scene_distance(seen.layouts)
    _, looks, scores = _scenes(examples, seen, distance, predictor)
    if split == "val" and predictor.info.get("learnt_validation"):
        scores.novelty = None
    return drift.usual_images(split, scores, looks, distance, predictor.info.get("unknown_rate"))


def _held_out(model: StoredModel, config: Config) -> tuple[str, Sequence[Example]]:
    """Find the held-out images of a model that has no record of them."""
    try:
        splits = training_data(model, Config(project=config.project)).splits
    except InputError as error:
        raise InputError(
            f"{model.path} has no record of its usual images, and its run's cannot be read. Give "
            "some that it has not learnt from as --reference."
        ) from error
    split = "test" if "test" in splits else "val"
    return split, splits[split]


def _clearest(shift: drift.Shift, new: _Measured, class_names: Sequence[str]) -> list[Example]:
    if isinstance(shift.edge, str):
        column = class_names.index(shift.edge)
        beyond = new.scores.probabilities[:, column] * new.scores.predicted[:, column]
    else:
        beyond = drift.measures_of(new.scores, new.looks)[shift.measure] - shift.edge
        beyond *= 1 if shift.side == "above" else -1
    return [new.examples[at] for at in np.argsort(-beyond)[:_SHOWN_PHOTOS] if beyond[at] > 0]


def monitor_photos(
    model: StoredModel,
    reference: Location | None,
    ignored: Collection[str],
    model_name: str | None,
    config: Config,
) -> Drift:
    """Compare `config.data` with the `reference` photos, or else with the model's held-out ones."""
    usual, name = model.manifest().usual, data_name(data_path(config.data))
    with open_predictor(model, config.session) as predictor:
        examples = _fair_sample(config.data, model_name, predictor, config)
        if reference:
            given = _fair_sample(DataConfig(path=reference), model_name, predictor, config)
            usual = _usual("data", given, predictor)
        usual = usual or _usual(*_held_out(model, config), predictor)
        new = _scenes(*_looked_at(examples, predictor), usual.scene_distance, predictor)
    names = predictor.class_names
    given_classes = dict(zip(names, new.scores.predicted.T, strict=True))
    shown = [
        ShownShift(shift, _clearest(shift, new, names))
        for shift in drift.shifts(usual, drift.measures_of(new.scores, new.looks), given_classes)
        if shift.measure not in ignored
    ]
    compared_with = counted(usual.objects, f"{SPLIT_WORDS[usual.split]} image")
    return Drift(name, compared_with, len(examples), len(new.examples), shown, usual.objects)
