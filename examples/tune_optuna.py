"""An Optuna study on a pool: two trials at a time, of two ranks each. Poor ones are stopped early."""

from functools import partial

import optuna

from launchlib import Launcher, log_metrics, should_stop


def train(rate, steps=120):
    import torch

    device = "cuda" if torch.distributed.get_backend() == "nccl" else "cpu"
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 1).to(device))
    optimizer, inputs = torch.optim.SGD(model.parameters(), lr=rate), torch.randn(4096, 512).to(device)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        (loss := (model(inputs) - inputs[:, :1]).square().mean()).backward()
        optimizer.step()
        log_metrics(step=step, loss=loss)
        if step == steps or should_stop():
            return loss.item()


def objective(trial):
    with pool.start(partial(train, trial.suggest_float("rate", 1e-5, 0.3, log=True))) as job:
        for values in (point.values for point in job.metrics() if point.rank == 0):
            trial.report(values["loss"], values["step"])
            if trial.should_prune():
                job.request_stop()
                raise optuna.TrialPruned(f"It ended with a loss of {job.wait().values[0]:.3g}.")
        return job.wait().values[0]


study = optuna.create_study(pruner=optuna.pruners.MedianPruner(n_startup_trials=2, n_warmup_steps=10))
with Launcher("localhost:4", echo=False).connect() as cluster:
    pool = cluster.pool(ranks=2)
    study.optimize(objective, n_trials=8, n_jobs=pool.size)
print(study.best_params, study.best_value)
