"""`train` with an empty report, and with EXPORTS=no also without what an export is made of.

Exports and the image decoders are most of a tiny run's cost. A test of steps and faults needs
neither, and the tests with EXPORTS=yes run both on a cluster.
"""

import os
import sys

import tensorflow as tf

from estimator_cls import api, train
from estimator_cls.analysis.report import quick_report
from estimator_cls.data.images import preprocess
from estimator_cls.runs.manifest import Manifest
from estimator_cls.training import fitting, publishing


def write_empty_report(run, *_):
    print("A report was due.")
    run.report_file.write_text("<html></html>")


def leave_out_exports():
    publishing.build_exporters = lambda *_: []
    publishing.Publisher.complete_exports = lambda *_, **__: {
        "status": "finished",
        "best": {"step": 0, "metrics": {}},
    }
    api.TrainResult.best_export = None
    train.read_manifest = lambda _: Manifest()
    # The tests' images are all plain PNG files.
    preprocess.decode = lambda encoded, *_: tf.io.decode_png(encoded, channels=3)
    fitting.preview_pairs = lambda *_: []
    fitting.write_tensorboard_pairs = lambda *_: None


if __name__ == "__main__":
    quick_report.write_run_report = write_empty_report
    if os.environ.get("EXPORTS") == "no":
        leave_out_exports()
    sys.exit(train.main())
