import pytest
import tensorflow as tf

from estimator_cls.errors import InputError
from estimator_cls.runs import manifest


def test_labels_keep_any_text_but_line_breaks(tmp_path):
    names = [" a ", "猫", "b\u2028c\x85\x0c"]
    manifest.write_labels(tmp_path, names)
    assert manifest.read_labels(tmp_path) == names
    with pytest.raises(InputError, match="line break"):
        manifest.write_labels(tmp_path, ["a\nb"])


def test_manifest(tmp_path):
    written = manifest.Manifest(step=3, metrics={"loss": float("inf")}, model={"size": [1, 2]})
    manifest.write_manifest(tmp_path, written)
    assert manifest.read_manifest(tmp_path) == written
    assert written.versions["tensorflow"] == tf.__version__
    for text, message in (
        ('{"format_version": 3, "step": "x"}', "Upgrade estimator-cls"),
        ('{"step": "x"}', "step"),
        ("[]", "top level"),
        ("{", "not JSON"),
    ):
        (tmp_path / manifest.MANIFEST_FILE).write_text(text)
        with pytest.raises(InputError, match=message):
            manifest.read_manifest(tmp_path)
