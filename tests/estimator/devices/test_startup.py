"""GPU choice, against a stand-in for the driver's tool. No test here has a real GPU."""

import os
import sys
from unittest import mock

import pytest
import tensorflow as tf

from estimator_cls.config import SessionConfig
from estimator_cls.errors import InputError
from estimator_cls.estimator.devices import hardware, startup
from estimator_cls.estimator.distributed.cluster import Task
from scripts.check_platform import problem


@pytest.fixture(autouse=True)
def _own_environment():
    with mock.patch.dict(os.environ), mock.patch.dict(hardware._users_visible, clear=True):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        yield


@pytest.fixture
def three_gpus(tmp_path):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\n" + "".join(f"echo '{n}, GPU-{n}abc, 1000'\n" for n in range(3)))
    tool.chmod(0o755)
    os.environ["PATH"] = str(tmp_path)


@pytest.mark.parametrize(
    ("visible", "request_", "result"),
    [
        (None, None, "0"),
        (None, "2,0", "2,0"),
        (None, "all", "0,1,2"),
        (None, "none", "-1"),
        ("2,1", "0", "2"),
        ("2,1", "all", "2,1"),
        ("GPU-2a,GPU-0a", "1", "GPU-0a"),
        ("", "0", "-1"),
    ],
)
def test_indices_count_within_the_visible_gpus(three_gpus, visible, request_, result):
    if visible is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible
    for _ in range(2):  # A second start in one process must not count within its own choice.
        hardware.select_gpus(request_)
        assert os.environ["CUDA_VISIBLE_DEVICES"] == result


def test_a_missing_index_is_an_error(three_gpus):
    os.environ["CUDA_VISIBLE_DEVICES"] = "1,2"
    with pytest.raises(InputError, match=r"no GPU 2\. The visible GPUs are numbered 0, 1"):
        startup.start_tensorflow(SessionConfig(gpu="2"))


def test_a_gpu_that_tensorflow_cannot_use_names_the_extra(three_gpus, caplog):
    startup.start_tensorflow(SessionConfig(gpu="0"))
    assert "pip install 'estimator-cls[cuda]'" in caplog.text


def test_no_gpu_is_one_warning_or_an_error(tmp_path, caplog):
    os.environ["PATH"] = str(tmp_path)
    startup.start_tensorflow(SessionConfig(gpu="3"))
    assert caplog.messages == ["No GPU was found; using the CPU."]
    with pytest.raises(InputError, match="require_gpu"):
        startup.start_tensorflow(SessionConfig(gpu="0", require_gpu=True))


def test_memory_and_thread_settings_reach_tensorflow(monkeypatch):
    tf, chosen = mock.Mock(), [hardware.Gpu("0", memory_mb=1000)]
    monkeypatch.setitem(sys.modules, "tensorflow", tf)
    startup._configure(SessionConfig(intra_op_threads=3, inter_op_threads=4), ["gpu"], chosen)
    tf.config.experimental.set_memory_growth.assert_called_once_with("gpu", True)
    tf.config.threading.set_intra_op_parallelism_threads.assert_called_once_with(3)
    tf.config.threading.set_inter_op_parallelism_threads.assert_called_once_with(4)
    startup._configure(SessionConfig(memory_fraction=0.25), ["gpu"], chosen)
    tf.config.LogicalDeviceConfiguration.assert_called_once_with(250)


@pytest.mark.parametrize(
    ("gpu_count", "nccl", "expected"), [(1, True, "NCCL"), (1, False, "RING"), (0, True, "RING")]
)
def test_hosts_with_gpus_sum_their_gradients_over_nccl(gpu_count, nccl, expected, monkeypatch):
    from estimator_cls.estimator.distributed import collective

    monkeypatch.setattr(collective, "prepare_collectives", lambda _: None)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: ["GPU"] * gpu_count)
    monkeypatch.setattr(tf.distribute, "MultiWorkerMirroredStrategy", lambda _, options: options)
    task = Task("worker", 0, {"worker": ["127.0.0.1:1", "127.0.0.1:2"]})
    options = collective._strategy(task, SessionConfig(nccl=nccl))
    assert options.implementation.name == expected


@pytest.mark.parametrize(
    ("system", "complaint"),
    [
        (("3.11.0", "Linux", "x86_64", "2.28"), ""),
        (("3.13.9", "Linux", "aarch64", "2.41"), ""),
        (("3.12.1", "Darwin", "arm64", "14.0"), ""),
        (("3.10.9", "Linux", "x86_64", "2.36"), "Python 3.11 to 3.13"),
        (("3.14.0", "Linux", "x86_64", "2.36"), "Python 3.11 to 3.13"),
        (("3.12.1", "Darwin", "arm64", "13.6"), "This is Darwin on arm64 (13.6)"),
        (("3.12.1", "Darwin", "x86_64", "15.1"), "Apple silicon"),
        (("3.12.1", "Linux", "x86_64", ""), "no glibc"),
        (("3.12.1", "Windows", "AMD64", ""), "WSL"),
    ],
)
def test_an_install_is_stopped_where_there_are_no_wheels(system, complaint):
    found = problem(*system)
    assert complaint in found and bool(found) == bool(complaint)
