"""How often a WILDCAT export's class map peaks in that class's tile, on collages.py's test split.

python benchmarks/wildcat_peaks.py runs/collages collages
"""

import json
import sys
from pathlib import Path

import numpy as np

from estimator_cls.estimator.devices.startup import start_tensorflow
from estimator_cls.runs.model_paths import find_export


def main(model: Path, collages: Path) -> None:
    start_tensorflow()
    from estimator_cls.predictors.graph_model import GraphModel
    from estimator_cls.runs.manifest import read_labels

    export = find_export(model)
    labels, tiles = read_labels(export), json.loads((collages / "tiles.json").read_text())
    hits, chances = [], []
    with GraphModel(export) as served:
        for name in (name for name in tiles if name.startswith("test/")):
            files = np.array([(collages / name).read_bytes()], object)
            (maps,) = served.run("inspect", {"image_bytes": files})["class_maps"]
            for present in set(tiles[name]):
                heat = maps[..., labels.index(present)]
                # A cell's centre. With an odd side, one on the border counts for the later tile.
                row, column = (
                    np.array(np.unravel_index(heat.argmax(), heat.shape)) + 0.5
                ) / heat.shape
                hits.append(tiles[name][2 * int(row >= 0.5) + int(column >= 0.5)] == present)
                chances.append(tiles[name].count(present) / 4)
    print(f"{np.mean(hits):.1%} of {len(hits)} present classes; chance is {np.mean(chances):.1%}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
