"""TF_CONFIG, shares and messages, without a second process."""

import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import yaml

from estimator_cls import train
from estimator_cls.config import DataConfig
from estimator_cls.data import inputs
from estimator_cls.data.images.spec import ImageSpec
from estimator_cls.data.loading import load_training_data
from estimator_cls.errors import InputError
from estimator_cls.estimator.distributed.cluster import Task, task_from_environment
from estimator_cls.estimator.distributed.sharding import own_share
from estimator_cls.estimator.distributed.worker_group import WorkerGroup, share_of

TWO = {"worker": ["a:1", "b:1"]}
FIRST = {"type": "worker", "index": 0}


@pytest.fixture
def task_of(monkeypatch):
    def parse(value):
        monkeypatch.setenv("TF_CONFIG", value if isinstance(value, str) else json.dumps(value))
        return task_from_environment()

    return parse


def member(rank, size):
    group = WorkerGroup()
    group.rank, group.size = rank, size
    return group


@pytest.mark.parametrize("text", ["", " ", "{}", '{"environment": "cloud"}'])
def test_no_cluster_means_alone(task_of, text):
    assert task_of(text) == Task()
    assert Task().is_chief


def test_who_is_the_chief(task_of):
    assert task_of({"cluster": TWO, "task": FIRST}).is_chief
    assert not task_of({"cluster": TWO, "task": {"type": "worker", "index": "1"}}).is_chief
    full = {**TWO, "chief": ["c:1"], "evaluator": ["unused"], "ps": []}
    assert not task_of({"cluster": full, "task": FIRST}).is_chief
    assert task_of({"cluster": full, "task": {"type": "chief"}}).is_chief
    evaluator = task_of({"cluster": full, "task": {"type": "evaluator"}})
    assert (evaluator.is_evaluator, evaluator.is_chief, len(evaluator.members)) == (True, False, 3)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("{'cluster': 1}", "not JSON"),
        ("[]", "not a JSON object"),
        ({"task": FIRST}, "needs a cluster"),
        ({"cluster": {"worker": "a:1"}, "task": FIRST}, "list of addresses"),
        ({"cluster": TWO}, "of type None"),
        ({"cluster": TWO, "task": {"type": "worker", "index": 2}}, "has 2 of type worker"),
        ({"cluster": TWO, "task": {"type": "worker", "index": -1}}, "number -1"),
        ({"cluster": TWO, "task": {"type": "evaluator"}}, 'must list "evaluator"'),
        ({"cluster": {**TWO, "ps": ["c:1"]}, "task": FIRST}, "parameter servers"),
        ({"cluster": {"workers": ["a:1"]}, "task": FIRST}, "Did you mean worker"),
        ({"cluster": {"master": ["a:1"]}, "task": FIRST}, "Did you mean chief"),
        ({"cluster": {"chief": ["a:1", "b:1"]}, "task": FIRST}, "at most one"),
        ({"cluster": {"worker": ["a"]}, "task": FIRST}, "not host:port"),
        ({"cluster": {"worker": ["a:1", "a:1"]}, "task": FIRST}, "to two tasks"),
    ],
)
def test_a_bad_tf_config_says_what_is_wrong(task_of, value, message):
    with pytest.raises(InputError, match=message):
        task_of(value)


@pytest.mark.parametrize("workers", [2, 3, 5])
def test_shares_hold_each_row_once(workers):
    batches = tf.data.Dataset.range(9).batch(4)
    shares = [own_share(batches, member(rank, workers)) for rank in range(workers)]
    for whole, *parts in tf.data.Dataset.zip(batches, *shares).as_numpy_iterator():
        expected = [whole[share_of(len(whole), rank, workers)] for rank in range(workers)]
        np.testing.assert_equal(parts, expected)
        np.testing.assert_equal(np.concatenate(parts), whole)


def test_a_worker_reads_only_its_own_images(nine_images, monkeypatch):
    config = DataConfig(path=nine_images, shuffle=False)
    examples = load_training_data(config, seed=0, cache_dir=None).splits["train"]
    read, read_encoded = [], inputs.read_decodable
    monkeypatch.setattr(
        inputs,
        "read_decodable",
        lambda e, how: read.append(examples.index(e)) or read_encoded(e, how),
    )
    options = {
        "num_classes": 3,
        "spec": ImageSpec.from_config(config, (8, 8)),
        "config": config,
        "batch_size": 4,
        "share": lambda count: share_of(count, 1, 2),
    }
    sizes = [len(features["image"]) for features, _ in inputs.eval_dataset(examples, **options)]
    assert (sizes, sorted(read)) == ([2, 2, 0], [2, 3, 6, 7])
    read.clear()
    list(inputs.train_dataset(examples, seed=0, stop_step=2, **options))
    assert sorted(read) == [2, 3, 6, 7]


def test_arrays_arrive_as_they_were_sent():
    group = member(0, 2)
    group.gather_bytes = lambda content: [content, content]
    arrays = [np.array([[b"a\0", b""]], object), np.zeros((0, 3), "float32"), np.array(True)]
    for sent, arrived in zip(arrays, group.gather_arrays(arrays)[1], strict=True):
        np.testing.assert_array_equal(arrived, sent, strict=True)


def test_the_kubernetes_job_is_one_consistent_cluster(task_of):
    text = (Path(__file__).parents[3] / "deploy/kubernetes-train.yaml").read_text()
    job, service, policy = (document["spec"] for document in yaml.safe_load_all(text))
    pod, labels = job["template"]["spec"], job["template"]["metadata"]["labels"]
    (container,) = pod["containers"]
    assert service["selector"] == policy["podSelector"]["matchLabels"] == labels
    assert job["parallelism"] == job["completions"]
    for index in range(job["completions"]):
        task = task_of(container["env"][1]["value"].replace("$(INDEX)", str(index)))
        assert len(task.members) == job["completions"]
        assert task.trainers["worker"][task.index] == f"train-{index}.{pod['subdomain']}:2222"
    train._command._parse(container["args"])
    assert train._command.load_config().train.batch_size == 256
    project, (preparing,) = train._command.load_config().project, pod["initContainers"]
    assert {str(project.model_dir), str(project.cache_dir)} <= set(preparing["command"])
    assert preparing["image"] == container["image"]
