"""What a trainer may delete or replace in a bucket, tried with small stand-ins for run folders."""

import contextlib
import json
import os
import re
import shutil
from pathlib import Path

import pytest

from estimator_cls import clear_cache
from estimator_cls.errors import InputError, RunError
from estimator_cls.hooks.upload import UploadHook
from estimator_cls.runs.working_copy import WorkingCopy, working_copy
from estimator_cls.storage import claim
from estimator_cls.storage.mirror import Mirror
from estimator_cls.storage.staging import deliver_text
from estimator_cls.storage.store import Store, StoreError
from estimator_cls.support import atomic, cache

SUMMARY = {"format_version": 1, "status": "running", "examples": {"train": 1, "val": 1, "test": 0}}
BEGUN = {"summary.json": json.dumps(SUMMARY).encode(), "config.yaml": b"format_version: 2\n"}
HERE, ELSEWHERE = Path("here"), Path("elsewhere")
# A version whose number does not show its upload to be old.
RECENT = 9999999999


def checkpoint(step, content=b"ours"):
    return {f"checkpoints/{step}/{name}": content for name in ("model.ckpt.index", "state.json")}


def version(number, content=b"ours"):
    return {f"export/best/{number}/{name}": content for name in ("saved_model.pb", "variables/v")}


def save(folder, files):
    for key, content in files.items():
        atomic.write_bytes(folder / key, content)


def numbers(keys, parent="checkpoints"):
    return sorted({int(found[1]) for key in keys if (found := re.match(rf"{parent}/(\d+)/", key))})


def local_files(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.fixture
def run(s3, monkeypatch):
    """The run's URL. A trainer that waits for another to go silent fails the test."""
    monkeypatch.setattr(claim._log, "info", lambda *_: pytest.fail("It had to wait."))
    return f"{s3.url}/run"


@pytest.fixture
def impatient(run, monkeypatch):
    """Let a trainer wait for another, but not for long."""
    monkeypatch.setattr(claim._log, "info", lambda *_: None)
    monkeypatch.setattr(claim, "_SILENT_SECONDS", 0.01)
    monkeypatch.setattr(claim, "_BEAT_SECONDS", 0.02)


@contextlib.contextmanager
def training(run, files, cache_dir=HERE):
    """Begin to train, and upload some files."""
    with working_copy(run, cache_dir, trains=True) as copy:
        save(copy.path, BEGUN | files)
        copy.upload()
        yield copy


def silent_trainer(run, files):
    """Upload some files and then, as if killed or frozen, neither beat nor clean up."""
    copy = WorkingCopy(Mirror(run, HERE, "working"), HERE, trains=True)
    copy.claim._ending.set()
    save(copy.path, BEGUN | files)
    copy.upload()
    return copy


def cut_off(s3, run, uploaded, unsent):
    """Train, lose the store, and go on to the end. Return the local copy."""
    with pytest.raises(StoreError, match="the cache keeps"), training(run, uploaded) as copy:
        s3.interfere = lambda method, path: 500
        save(copy.path, unsent)
    s3.reset()
    return copy.path


def resume(run, cache_dir=HERE):
    """Open the run and end at once. Return the files that the trainer found."""
    with working_copy(run, cache_dir, trains=True) as copy:
        return local_files(copy.path)


def test_a_run_deletes_its_own_old_files_on_any_machine(s3, run):
    with training(run, checkpoint(10) | version(1)):
        pass
    with training(run, checkpoint(20) | version(2), ELSEWHERE) as copy:
        shutil.rmtree(copy.path / "checkpoints/10")
        shutil.rmtree(copy.path / "export/best/1")
    assert numbers(s3.keys(run)) == [20] and numbers(s3.keys(run), "export/best") == [2]


def test_what_the_user_copies_in_or_changes_is_never_deleted(s3, run):
    theirs = version(5, b"mine") | checkpoint(500, b"mine")
    theirs |= {"export/best/1/notes.txt": b"mine", "export/best/2/variables/v": b"mine"}
    for parent in ("", "a/b/", "export/best/"):
        theirs |= {f"{parent}{name}/a.jpg": b"mine" for name in ("uploading-2023", "2023")}
    with training(run, checkpoint(10) | version(1) | version(2)) as copy:
        s3.files.pipe({f"{run}/{key}": content for key, content in theirs.items()})
        save(copy.path, checkpoint(20) | version(6))
    with training(run, {}, ELSEWHERE) as copy:
        for number in (1, 2, 5):
            shutil.rmtree(copy.path / f"export/best/{number}")
    assert (version(1) | version(2) | theirs).items() <= s3.contents(run).items()


def test_a_version_deleted_to_roll_back_stays_deleted(s3, run):
    copy = silent_trainer(run, checkpoint(10) | version(1) | version(2))
    s3.files.rm(f"{run}/export/best/2", recursive=True)
    save(copy.path, checkpoint(20))
    copy.upload()
    assert numbers(resume(run), "export/best") == numbers(s3.keys(run), "export/best") == [1]


def test_a_new_manifest_reaches_its_version_and_brings_no_deleted_one_back(s3, run):
    manifests = [f"export/best/{number}/assets.extra/manifest.json" for number in (1, 2)]
    first = checkpoint(10) | version(1) | version(2) | dict.fromkeys(manifests, b"early")
    with training(run, first) as copy:
        s3.files.rm(f"{run}/export/best/2", recursive=True)
        save(copy.path, dict.fromkeys(manifests, b"tested"))
    assert s3.contents(run)[manifests[0]] == b"tested"
    assert numbers(resume(run), "export/best") == numbers(s3.keys(run), "export/best") == [1]


def test_a_checkpoint_that_the_user_put_there_is_not_replaced(s3, run):
    with pytest.raises(StoreError, match="Move that one"), training(run, checkpoint(10)) as copy:
        s3.files.pipe({f"{run}/{key}": value for key, value in checkpoint(20, b"mine").items()})
        save(copy.path, checkpoint(20))
    assert checkpoint(20, b"mine").items() <= s3.contents(run).items()
    s3.files.rm(f"{run}/checkpoints/20", recursive=True)
    resume(run)
    assert checkpoint(20).items() <= s3.contents(run).items()


def test_a_new_state_never_stands_for_a_checkpoint_that_was_deleted(s3, run):
    with training(run, checkpoint(10)) as copy:
        s3.files.rm(f"{run}/checkpoints/10", recursive=True)
        save(copy.path, {"checkpoints/10/state.json": b"exported"})
    assert checkpoint(10).keys() <= s3.keys(run)


def test_files_that_the_cache_has_lost_stay_in_the_bucket(s3, run):
    with training(run, checkpoint(10) | version(1)) as copy:
        shutil.rmtree(copy.path / "checkpoints")
        shutil.rmtree(copy.path / "export")
    assert (checkpoint(10) | version(1)).keys() <= s3.keys(run)


def test_a_live_run_is_refused_before_anything_is_written(s3, run, impatient, monkeypatch):
    monkeypatch.setattr(claim, "_SILENT_SECONDS", 600)
    with training(run, checkpoint(10)) as live:
        s3.reset()
        for cache_dir in (HERE, ELSEWHERE):
            with pytest.raises(InputError, match=f"Another process is training in {run}"):
                resume(run, cache_dir)
        assert all(path.endswith("/trainer.txt") for _, path in s3.writes())
        save(live.path, checkpoint(20))
    assert numbers(s3.keys(run)) == [10, 20]


def test_of_two_trainers_that_start_together_the_later_writes_nothing(s3, run):
    with pytest.raises(RunError, match="has taken"), working_copy(run, ELSEWHERE, True) as later:
        with training(run, checkpoint(10)):
            pass
        s3.reset()
        save(later.path, BEGUN | checkpoint(10, b"later"))
    assert not s3.writes()


def test_a_silent_trainer_is_replaced_and_keeps_its_work_if_it_wakes(s3, run, impatient, caplog):
    frozen = silent_trainer(run, checkpoint(10))
    with training(run, checkpoint(20, b"second"), ELSEWHERE):
        pass
    s3.reset()
    save(frozen.path, checkpoint(20, b"first"))
    with pytest.raises(RunError, match="has taken"):
        frozen.upload()
    assert checkpoint(20, b"second").items() <= resume(run).items() and not s3.writes()
    aside = Path(re.search(r"now in the run folder (\S+)\.", caplog.text)[1])
    cache.clear(HERE)
    assert (checkpoint(10) | checkpoint(20, b"first")).items() <= local_files(aside).items()


@pytest.mark.parametrize("ending", [None, KeyboardInterrupt, RunError])
def test_a_run_that_has_ended_resumes_elsewhere_at_once(run, ending):
    with contextlib.suppress(KeyboardInterrupt, RunError), training(run, {}) as copy:
        save(copy.path, checkpoint(10))
        if ending:
            raise ending
    assert numbers(resume(run, ELSEWHERE)) == [10]


def test_a_killed_trainer_resumes_on_its_own_machine_at_once(s3, run):
    save(silent_trainer(run, checkpoint(10)).path, checkpoint(20))
    assert numbers(resume(run)) == numbers(s3.keys(run)) == [10, 20]


@pytest.mark.parametrize("last", ["checkpoints/20/state.json", f"{RECENT}/saved_model.pb"])
@pytest.mark.parametrize("machine", [HERE, ELSEWHERE], ids=str)
def test_half_an_upload_is_finished_or_cleared(s3, run, impatient, last, machine):
    copy = silent_trainer(run, checkpoint(10))

    def fail_from_then_on(method, path):
        if method == "PUT" and path.endswith(last):
            s3.interfere = lambda method, path: 500
            return 500
        return None

    s3.interfere, more = fail_from_then_on, checkpoint(20) | version(RECENT)
    save(copy.path, more)
    with pytest.raises(StoreError):
        copy.upload()
    s3.reset()
    with training(run, {}, machine) as copy:
        pass
    assert s3.keys(run) == {*local_files(copy.path), "trainer.txt"}
    assert (more.keys() <= s3.keys(run)) == (machine == HERE)


@pytest.mark.parametrize("trains", [True, False])
def test_a_refused_command_writes_nothing_though_work_is_waiting(s3, run, trains):
    cut_off(s3, run, checkpoint(10), checkpoint(20))
    with pytest.raises(InputError), working_copy(run, HERE, trains) as copy:
        save(copy.path, {"output.log": b"Refused."})
        raise InputError
    assert not s3.writes() and numbers(resume(run)) == [10, 20]


def test_other_commands_upload_only_their_own_files_and_lose_no_checkpoint(s3, run):
    cut_off(s3, run, checkpoint(10), checkpoint(20) | {"report.html": b"old"})
    with working_copy(run, HERE, trains=False) as copy:
        save(copy.path, {"report.html": b"new"})
    deliver_text(f"{run}/checkpoints/notes.txt", "", HERE)
    assert sorted(path.rpartition("/")[2] for _, path in s3.writes()) == [
        "notes.txt",
        "report.html",
    ]
    assert numbers(resume(run)) == [10, 20]


def test_denied_requests_do_not_end_training(s3, run, caplog):
    with training(run, checkpoint(10)) as copy:
        s3.interfere = lambda method, path: 403
        save(copy.path, checkpoint(20))
        UploadHook(copy.upload).after_checkpoint(None)
        assert "Training goes on" in caplog.text
        s3.interfere = lambda method, path: 403 if method in ("DELETE", "POST") else None
        shutil.rmtree(copy.path / "checkpoints/10")
    assert numbers(s3.keys(run)) == [10, 20] and "stay in the bucket" in caplog.text


def test_trimming_and_clearing_keep_only_what_is_not_uploaded(s3, run, capsys):
    with training(f"{s3.url}/finished", checkpoint(10)) as finished:
        pass
    unsent = cut_off(s3, run, checkpoint(10), checkpoint(20))
    for entry in HERE.glob("*/*/*"):
        os.utime(entry, (1, 1))
    cache.trim(HERE, 0)
    assert unsent.exists() and not finished.path.exists()
    assert clear_cache.main([f"--cache_dir={HERE}"]) == 0
    assert f"may hold checkpoints that {run} lacks" in capsys.readouterr().err
    resume(run)
    assert numbers(s3.keys(run)) == [10, 20]
    cache.clear(HERE)
    assert not any(HERE.iterdir())


def test_clearing_the_cache_does_not_let_a_second_trainer_in(s3, run):
    with training(run, checkpoint(10)) as live:
        cache.clear(HERE)
        with pytest.raises(InputError, match="Another process is training"):
            resume(run)
        save(live.path, checkpoint(20))
    assert numbers(s3.keys(run)) == [10, 20]


@pytest.mark.parametrize("machine", [HERE, ELSEWHERE], ids=str)
def test_a_run_without_a_record_resumes_whole_and_loses_nothing(s3, run, machine):
    """The first release kept no record. Here it was killed in the middle of an upload."""
    name, mirror = {"trainer.txt": b"0123456789abcdef" * 2 + b"\n"}, Mirror(run, HERE, "working")
    uploaded = checkpoint(10) | version(1)
    save(mirror.local, BEGUN | name | uploaded)
    mirror.push(mirror.changed())
    save(mirror.local, checkpoint(20) | checkpoint(30))
    unnoted = checkpoint(20) | {"checkpoints/30/model.ckpt.index": b"half"}
    s3.files.pipe({f"{run}/{key}": content for key, content in unnoted.items()})
    cache.clear(HERE)
    with training(run, {} if machine == HERE else checkpoint(30), machine) as copy:
        assert numbers(local_files(copy.path)) == [10, 20, 30]
        shutil.rmtree(copy.path / "checkpoints/10")
    found = s3.contents(run)
    assert (uploaded | checkpoint(20) | checkpoint(30)).items() <= found.items()
    assert b"half" in found.values()


@pytest.mark.parametrize("key", ["trainer.txt", "model_files/uploads.json"])
def test_a_file_of_a_later_format_is_refused(s3, run, key):
    with training(run, checkpoint(10)):
        pass
    Store(run).write(key, b'{"format_version": 99}')
    s3.reset()
    with pytest.raises(InputError, match="Upgrade"), training(run, checkpoint(20)):
        pass
    assert not s3.writes()
