import os
import sys
from pathlib import Path

import pytest

from estimator_cls import clear_cache
from estimator_cls.support import atomic, cache


def test_trim_deletes_the_longest_unused_and_spares_what_is_in_use(tmp_path):
    entries = {name: cache.entry(tmp_path, "kind", name) for name in ("old", "newer", "in-use")}
    for path in entries.values():
        path.write_bytes(b"x" * 100)
    os.utime(entries["old"], (1, 1))
    os.utime(entries["newer"], (2, 2))
    cache.trim(tmp_path, 250)
    assert [name for name, path in entries.items() if path.exists()] == ["newer", "in-use"]
    cache.trim(tmp_path, 0)
    assert [name for name, path in entries.items() if path.exists()] == ["in-use"]


def test_clearing_leaves_the_users_own_files(tmp_path):
    (entry := cache.entry(tmp_path, "kind", "name")).touch()
    (tmp_path / "mine.txt").touch()
    assert clear_cache.main(["--cache_dir", str(tmp_path)]) == 0
    assert not entry.exists()
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


@pytest.mark.skipif(sys.platform != "linux", reason="macOS has another folder")
def test_the_cache_is_in_xdg_cache_home_or_else_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for configured, folder in {"": tmp_path / ".cache", "/c": Path("/c"), "c": Path("c")}.items():
        monkeypatch.setenv("XDG_CACHE_HOME", configured)
        assert cache.default_cache_dir() == folder / "estimator-cls"


def test_a_failed_write_leaves_the_old_file(tmp_path):
    atomic.write_text(target := tmp_path / "file", "old")
    with pytest.raises(ZeroDivisionError), atomic.replacing(target) as temporary:
        temporary.write_text("new")
        raise ZeroDivisionError
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]
