"""A URL in a setting is a value of its own, which cannot be mistaken for a local path."""

import os
import shutil
from pathlib import Path

import pytest

from estimator_cls.config import DataConfig, load_config, save_config
from estimator_cls.data import load_data
from estimator_cls.data.streaming import list_images
from estimator_cls.errors import InputError
from estimator_cls.support.urls import Url


@pytest.mark.parametrize("given", ["s3://bucket/photos/", Path("s3://bucket/photos")])
def test_a_url_is_no_path_and_is_saved_as_it_was_given(given, tmp_path):
    config = load_config(overrides={"data.path": given})
    url = config.data.path
    assert isinstance(url, Url) and not isinstance(url, os.PathLike)
    assert (url.name, url / "cats") == ("photos", "s3://bucket/photos/cats")
    assert config.model_dump(mode="json", warnings="error")["data"]["path"] == url
    save_config(config, tmp_path / "config.yaml")
    assert load_config(tmp_path / "config.yaml").data.path == "s3://bucket/photos"


def test_the_cache_cannot_be_a_url():
    with pytest.raises(InputError, match=r"cache_dir .* must be on this machine") as raised:
        load_config(overrides={"project.cache_dir": "s3://key:hunter2@bucket/cache"})
    assert "hunter2" not in str(raised.value)


def test_images_without_class_folders_are_listed_at_a_url(image_folder, tmp_path):
    folder = image_folder / "test/red"
    listing = list_images(DataConfig(path=f"file://{folder}"), tmp_path)
    assert sorted(entry.id for entry in listing.entries) == sorted(os.listdir(folder))


def test_a_lone_class_folder_at_a_url_is_that_class(image_folder, tmp_path):
    shutil.copytree(image_folder / "test/red", tmp_path / "new/red")
    config = DataConfig(path=f"file://{tmp_path}/new")
    index = load_data(config, cache_dir=tmp_path / "cache", model_classes=["blue", "red"])
    assert [example.label_names for example in index.select("all")] == [("red",)] * 3
