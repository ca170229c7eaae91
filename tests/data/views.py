"""An index, in shapes that are easy to compare."""

import pytest

from estimator_cls.config import Config, load_config
from estimator_cls.data import load_data
from estimator_cls.errors import InputError


def labels(index, split="all"):
    return {example.id: example.label_names for example in index.select(split)}


def ids_by_split(index):
    return {name: sorted(e.id for e in examples) for name, examples in index.splits.items()}


def reasons(index):
    return {item.id: item.reason for item in index.skipped}


def content(index):
    """All that must be the same whatever the layout."""
    splits = {
        name: sorted((e.id, e.labels, e.digest, e.width, e.height) for e in examples)
        for name, examples in index.splits.items()
    }
    return index.class_names, index.multi_label, splits


def sizes(index):
    return {split: len(examples) for split, examples in index.splits.items()}


def refusal(load, *arguments, **settings):
    with pytest.raises(InputError) as caught:
        load(*arguments, **settings)
    return str(caught.value)


def load_chosen(config, choice, cache_dir):
    """Load the data with a choice's flags, as a command would parse them."""
    pairs = list(zip(choice.flags[::2], choice.flags[1::2], strict=True))
    assignments = [value for flag, value in pairs if flag == "--set"]
    patterns = [value for flag, value in pairs if flag == "--pattern"]
    overrides = {"data.pattern": patterns} if patterns else {}
    chosen = load_config(None, assignments, overrides, base=Config(data=config))
    return load_data(chosen.data, cache_dir=cache_dir)
