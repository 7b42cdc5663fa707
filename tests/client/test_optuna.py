"""examples/tune_optuna.py, with the real Optuna."""

import importlib.util
import runpy
from pathlib import Path

from support import require

from launchlib import Job, JobInfo

EXAMPLE = Path(__file__).parents[2] / "examples" / "tune_optuna.py"


def test_poor_trials_are_pruned_and_their_ranks_leave_early_together(monkeypatch):
    require(importlib.util.find_spec("optuna"), "needs optuna")
    import optuna

    def study_of_known_rates(create=optuna.create_study, **options):
        study = create(**options)
        for rate in (0.01, 0.003, *[1e-5] * 6):
            study.enqueue_trial({"rate": rate})
        return study

    monkeypatch.setattr(optuna, "create_study", study_of_known_rates)
    study = runpy.run_path(str(EXAMPLE), run_name="__main__")["study"]
    assert study.best_params == {"rate": 0.01}
    assert optuna.trial.TrialState.PRUNED in {trial.state for trial in study.trials}
    results = [Job.attach(job.id).wait() for job in JobInfo.all()]
    steps = [[sum(point.rank == rank for point in result.metrics) for rank in (0, 1)] for result in results]
    assert len(steps) == 8 and all(first == second for first, second in steps)
    assert min(steps) < max(steps) == [120, 120]
