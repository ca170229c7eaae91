"""A format is one record in the registry: every command then takes its files."""

import io
import zipfile

import pytest

from estimator_cls import api
from estimator_cls.__main__ import main
from estimator_cls.config import Config
from estimator_cls.formats.record import INPUT, FileFormat
from estimator_cls.formats.registry import FILE_FORMATS
from estimator_cls.serving import Client
from estimator_cls.serving.server import ModelSource, Server, ServerOptions


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def unzipped(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


class Xyz(FileFormat):
    """The frozen graph itself in a zip archive, which a TensorFlow session runs."""

    name = "xyz"
    title = "XYZ"
    suffix = ".pb.xyz"
    runtime = "a session"

    def convert(self, graph, quantize, calibration):
        outputs = " ".join(graph.outputs)
        return zipped({"graph": graph.graph_def.SerializeToString(), "outputs": outputs})

    def with_texts(self, content, texts):
        model = {name: unzipped(content)[name] for name in ("graph", "outputs")}
        return zipped(model | dict(texts))

    def read_text(self, path, name):
        try:
            return unzipped(path.read_bytes())[name].decode()
        except (KeyError, zipfile.BadZipFile):
            return None

    def load(self, content, threads):
        import tensorflow as tf

        members = unzipped(content)
        with tf.Graph().as_default():
            tf.import_graph_def(tf.compat.v1.GraphDef.FromString(members["graph"]), name="")
            session = tf.compat.v1.Session()
        outputs = {name: f"{name}:0" for name in members["outputs"].decode().split()}
        return lambda pixels: session.run(outputs, {f"{INPUT}:0": pixels})


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(FILE_FORMATS, Xyz.name, Xyz())


def test_every_command_takes_its_files(trained_run, image_folder, tmp_path, capsys):
    file = tmp_path / "m.pb.xyz"
    assert main(["export", f"--model_dir={trained_run}", f"--output={file}"]) == 0
    assert "xyz float32" in capsys.readouterr().out
    assert main(["validate", f"--model={file}", f"--push_to={tmp_path}/served"]) == 0
    assert "loads in a session" in capsys.readouterr().out
    assert [path.name for path in tmp_path.glob("served/*/*")] == ["model.pb.xyz"]

    photos = sorted(image_folder.glob("test/*/*"))
    classes = [photo.parent.name for photo in photos]
    assert [row.class_name for row in api.predict(file, photos, config=Config())] == classes
    assert api.evaluate(file, image_folder, config=Config()).accuracy == 1
    source = ModelSource.from_model("model", tmp_path / "served")
    options = ServerOptions(grpc_port=0, rest_port=0)
    with Server([source], options) as server, Client(server.rest_url) as client:
        assert [row["class_names"] for row in client.predict(photos)] == classes


def test_a_record_that_lacks_a_fact_is_refused_at_once(monkeypatch):
    monkeypatch.delattr(Xyz, "runtime")
    with pytest.raises(TypeError, match="Xyz must state runtime"):
        Xyz()


def test_a_run_can_end_with_its_file(image_folder, tmp_path, capsys):
    flags = [f"--data={image_folder}", f"--model_dir={tmp_path}/run", "--network=small_cnn"]
    flags += ["--image_size=16", "--max_steps=2", "--set=export.exporters=best,xyz"]
    assert main(["train", *flags]) == 0
    (file,) = tmp_path.glob("run/export/xyz/*/model.pb.xyz")
    printed = capsys.readouterr()
    assert f"Exported and verified {file}" in printed.err
    assert f"XYZ file:     {file}" in printed.out
    assert api.TrainResult(tmp_path / "run", {}).edge_files == {"xyz": file}


def test_a_quantisation_that_it_lacks_is_refused(trained_run, tmp_path, capsys):
    flags = [f"--model_dir={trained_run}", f"--output={tmp_path}/m.xyz", "--quantize=int8"]
    assert main(["export", *flags]) == 2
    assert "not quantised to int8. Use --format tflite or --format onnx" in capsys.readouterr().err
