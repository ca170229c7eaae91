"""`train` with an empty report and, with EXPORTS=no, no exports. They are most of the cost."""

import os
import sys

from estimator_cls import api, train
from estimator_cls.analysis.report import quick_report
from estimator_cls.runs.manifest import Manifest
from estimator_cls.training import estimator_specs


def write_empty_report(run, *_):
    print("A report was due.")
    run.report_file.write_text("<html></html>")


if __name__ == "__main__":
    quick_report.write_run_report = write_empty_report
    if os.environ.get("EXPORTS") == "no":
        estimator_specs.build_exporters = lambda *_: []
        estimator_specs.collect_results = lambda *_: {
            "status": "finished",
            "best": {"step": 0, "metrics": {}},
        }
        api.TrainResult.best_export = None
        train.read_manifest = lambda _: Manifest()
    sys.exit(train.main())
