"""`MlflowHook`, against a real store on this machine."""

import pytest

from estimator_cls import api
from estimator_cls.config import Config
from estimator_cls.errors import InputError
from estimator_cls.estimator.callbacks import SessionRunContext, SessionRunHook
from estimator_cls.hooks import MlflowHook
from tests.inference.conftest import TINY

pytestmark = pytest.mark.slow


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    import mlflow

    return mlflow.MlflowClient()


def only_run(store):
    (run,) = store.search_runs([store.get_experiment_by_name("estimator-cls").experiment_id])
    return run


class Crash(SessionRunHook):
    def before_run(self, run_context):
        if run_context.step == 25:
            raise OSError("The power failed.")


def test_a_resumed_run_is_one_run_with_its_test_scores_and_report(store, image_folder, tmp_path):
    settings = TINY | {"plugins.hooks": "estimator_cls.hooks:MlflowHook"}
    with pytest.raises(OSError, match="power"):
        api.train(image_folder, "parts", config=Config(), settings=settings, hooks=[Crash()])
    assert only_run(store).info.status == "FAILED"

    result = api.train(image_folder, "parts", config=Config(), settings=settings)
    run = only_run(store)
    assert (run.info.status, run.info.run_name) == ("FINISHED", "parts")
    assert [m.step for m in store.get_metric_history(run.info.run_id, "val/accuracy")] == [20, 40]
    assert run.data.metrics["test/loss"] == result.summary["test"]["loss"]
    assert run.data.tags["model_id"] == api.describe(model="parts").id
    assert run.data.params["train.max_steps"] == "40"
    (tmp_path / "fetched").mkdir()
    store.download_artifacts(run.info.run_id, "report.html", "fetched")
    report = (tmp_path / "parts/report.html").read_bytes()
    assert (tmp_path / "fetched/report.html").read_bytes() == report


def test_a_store_fails_the_start_but_not_the_training(store, tmp_path, caplog):
    context = SessionRunContext(tmp_path)
    with pytest.raises(InputError, match="Check MLFLOW_TRACKING_URI"):
        MlflowHook(tracking_uri="nowhere://store").after_restore(context)

    hook = MlflowHook()
    hook.after_restore(context)
    store.delete_run(only_run(store).info.run_id)
    hook.after_evaluation(context, {"accuracy": 0.5})
    assert "MLflow has missed something" in caplog.text
