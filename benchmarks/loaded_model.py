"""How much `model.predict` on a PIL image adds to the bare signature on that image's file.

python benchmarks/loaded_model.py RUN IMAGES
"""

import statistics
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

from estimator_cls import api
from estimator_cls.runs.model_paths import find_export

if __name__ == "__main__":
    model = api.load(sys.argv[1])
    from estimator_cls.predictors.graph_model import GraphModel

    graph, bare, ours = GraphModel(find_export(sys.argv[1])), [], []
    for file in sorted(Path(sys.argv[2]).rglob("*.jpg"))[:60]:
        request = {"image_bytes": np.array([file.read_bytes()], object)}
        image = Image.open(file).convert("RGB")
        started = time.perf_counter()
        graph.run("serving_default", request)
        between = time.perf_counter()
        model.predict(image)
        bare.append(1000 * (between - started))
        ours.append(1000 * (time.perf_counter() - between))
    print(f"Signature {statistics.median(bare):.1f} ms, predict {statistics.median(ours):.1f} ms")
