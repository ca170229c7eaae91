"""The search's decisions, with a builder whose candidates have made-up figures."""

import time

import pytest

from estimator_cls.runs.frontier import Budget, Candidate, Frontier
from estimator_cls.shrinking.candidates import MeasuredModel
from estimator_cls.shrinking.designs import Design
from estimator_cls.shrinking.search import Search

BYTES = {None: 4, "float16": 2, "int8 weights": 1, "int8": 1, "fast int8": 1}


class Designs:
    original = Design("vit", (168, 168), 12)
    reads_inner_blocks = True

    def depths(self):
        return range(12, 3, -1)

    def refits(self, blocks):
        designs = [Design("vit", (side, side), blocks, {"a": 1}) for side in range(168, 55, -14)]
        return [self.original, *designs[1:]] if blocks == 12 else designs

    def frozen(self, network):
        return [Design(network.name, (side, side), 0, {"a": 1}) for side in (224, 160, 96)]

    def students(self, network):
        return [Design(network.name, (s, s), 0, {"a": 1}, True) for s in (128, 96, 64)]


class Builder:
    frozen_score = 0.8

    def __init__(self):
        self.trained = []

    def is_built(self, design, precision):
        return False

    def build(self, design, precision, seconds=None):
        self.trained += [design] * bool(design.settings)
        side = design.size[0]
        if design.student:
            size, latency, score = 2.9, 5 * (side / 128) ** 2, 0.8 + side / 1280
        elif not design.blocks:
            size, latency, score = 3.1 * BYTES[precision], 8 * (side / 224) ** 2, self.frozen_score
        else:
            size = 1.8 * design.relative_size * BYTES[precision]
            full_latency = {"int8": 30, "fast int8": 26}.get(precision, 50)
            latency = full_latency * design.relative_latency / Designs.original.relative_latency
            score = 0.96 - 0.3 * (1 - side / 168) ** 2 - 0.015 * (12 - design.blocks)
        name = f"{design.title}, {precision}"
        figures = Candidate(
            name=name, size_mb=size, latency_ms=latency, score=score, loss=1 - score
        )
        return MeasuredModel(design, precision, figures, "file")

    def time_untrained(self, design, precision):
        timed = Builder().build(design, precision).candidate.model_copy(update={"score": None})
        return MeasuredModel(design, precision, timed, None)


def search(deadline=None, **limits):
    full = Candidate(name="full", size_mb=88, latency_ms=80, score=0.96)
    facts = {"step": 1, "file_format": "onnx", "metric": "accuracy", "images": 1000}
    frontier, builder = Frontier(budget=Budget(**limits), full=full, **facts), Builder()
    searching = Search(frontier, Designs(), builder, deadline)
    return searching.run(), builder.trained, searching


@pytest.mark.parametrize(
    "limits, chosen, trainings",
    [
        ({"max_size_mb": 100}, "vit, 168 px, 12 blocks, None", 0),
        ({"max_size_mb": 50}, "vit, 168 px, 12 blocks, float16", 0),
        ({"max_size_mb": 25}, "vit, 168 px, 12 blocks, int8", 0),
        ({"max_size_mb": 5}, "resnet18_stage3 student, 128 px, int8", 2),
        ({"max_latency_ms": 27}, "vit, 168 px, 12 blocks, fast int8", 0),
        ({"max_latency_ms": 20}, "vit, 140 px, 12 blocks, fast int8", 2),
        ({"max_latency_ms": 3}, "resnet18_stage3 student, 96 px, int8", 5),
    ],
)
def test_the_cheap_ways_come_first(limits, chosen, trainings):
    best, trained, _ = search(**limits)
    assert best.candidate.name == chosen and len(trained) <= trainings


@pytest.mark.parametrize("size, precision", [(5, "int8 weights"), (6.5, "float16")])
def test_no_student_is_trained_where_a_frozen_network_comes_close(monkeypatch, size, precision):
    monkeypatch.setattr(Builder, "frozen_score", 0.94)
    best, trained, _ = search(max_size_mb=size)
    assert best.candidate.name == f"mobilenet_v3_timm, 224 px, {precision}"
    assert not any(design.student for design in trained)


def test_the_drop_is_a_limit_only_when_it_is_given():
    assert search(max_size_mb=5)[0] and search(max_size_mb=5, max_accuracy_drop=6.1)[0]
    assert search(max_size_mb=5, max_accuracy_drop=5.9)[0] is None


def test_nothing_is_trained_after_the_deadline():
    best, trained, searching = search(time.monotonic(), max_latency_ms=10)
    assert (best, trained, searching.cut_short) == (None, [], True)
