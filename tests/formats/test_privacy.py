"""An export holds no photo: not its file, not its pixels, and not its features."""

import io

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, UnidentifiedImageError
from sklearn.metrics.pairwise import cosine_distances

from estimator_cls.predictors.exported import SavedModelPredictor
from estimator_cls.predictors.graph_model import read_saved_model
from estimator_cls.runs.model_paths import find_export
from estimator_cls.serving.answers import read_answers
from estimator_cls.serving.warmup import read_warmup

pytest_plugins = ["tests.formats.shared"]


def stored_arrays(export):
    """Yield a name and the value of each variable, constant, warm-up input and recorded answer."""
    variables = tf.train.load_checkpoint(str(export / "variables/variables"))
    for name in variables.get_variable_to_shape_map():
        yield name, np.asarray(variables.get_tensor(name), order="C")
    (meta_graph,) = read_saved_model(export).meta_graphs
    graph = meta_graph.graph_def
    for nodes in (graph.node, *(function.node_def for function in graph.library.function)):
        for node in nodes:
            if node.op == "Const":
                yield node.name, tf.make_ndarray(node.attr["value"].tensor)
    for record in read_warmup(export):
        for name, tensor in record.predict_log.request.inputs.items():
            yield f"warm-up {name}", tf.make_ndarray(tensor)
    for signature, sides in read_answers(export).items():
        for side in sides:
            yield from ((f"{signature} {name}", np.asarray(value)) for name, value in side.items())


def is_image_file(value):
    try:
        return isinstance(value, bytes) and bool(Image.open(io.BytesIO(value)))
    except UnidentifiedImageError:
        return False


def vectors_in(array, width):
    """Cut an array into vectors of a width, by rows and by columns."""
    if array.dtype.kind not in "fiu" or not array.size or array.size % width:
        return np.empty((0, width))
    vectors = np.concatenate([array.reshape(-1, width), array.reshape(width, -1).T]).astype(float)
    return vectors[np.isfinite(vectors).all(axis=1) & vectors.any(axis=1)]


def arrays_holding(photos, arrays):
    """Name the arrays with a vector that points the way that one row of `photos` does.

    Each row is looked for as it is, centred, and standardised, and likewise at unit length. A match
    is far closer than any other photo, which a mean of several photos is not.
    """
    forms = []
    for rows in (photos, photos / np.linalg.norm(photos, axis=1, keepdims=True)):
        centred = rows - rows.mean(axis=0)
        forms += [rows, centred, centred / rows.std(axis=0).clip(1e-9)]
    to_nearest_other = [np.sort(cosine_distances(form), axis=1)[:, 1] for form in forms]
    wanted, limits = np.concatenate(forms), np.concatenate(to_nearest_other) / 100
    candidates = ((name, vectors_in(array, photos.shape[1])) for name, array in arrays)
    return [
        name
        for name, vectors in candidates
        if len(vectors) and (cosine_distances(vectors, wanted) < limits).any()
    ]


@pytest.mark.parametrize("run", ["trained_run", "default_run"])
@pytest.mark.slow
def test_an_export_holds_nothing_of_a_single_photo(run, image_folder, request):
    export = find_export(request.getfixturevalue(run))
    files = [photo.read_bytes() for photo in sorted(image_folder.rglob("*.*"))]
    on_disk = b"".join(path.read_bytes() for path in export.rglob("*") if path.is_file())
    assert not any(file[-200:] in on_disk for file in files)

    arrays = list(stored_arrays(export))
    stored_files = [item for _, array in arrays for item in array.flat[:99] if is_image_file(item)]
    assert stored_files, "The warm-up has made-up images."
    with SavedModelPredictor.open(export) as model:
        # A photo may also have been encoded anew.
        arrays.append(("stored image files", model.pixels(stored_files)))
        traces = {
            "pixels": np.array([Image.open(io.BytesIO(file)) for file in files]),
            "resized pixels": model.pixels(files),
            "features": model.inspect(files)["embedding"],
        }
    for kind, values in traces.items():
        photos = values.reshape(len(files), -1).astype(float)
        assert arrays_holding(photos, arrays) == [], kind
        # The search does find a photo that is stored centred, scaled and in a column.
        planted = np.random.default_rng(0).random((photos.shape[1], 3))
        planted[:, 1] = 2 * (photos[7] - photos.mean(axis=0))
        assert arrays_holding(photos, [("planted", planted.astype(np.float32))]), kind
