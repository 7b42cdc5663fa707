"""Calls one function on two of Slurm's nodes, again and again. Prints how long each call took.

Usage: on_slurm.py submitit|launchlib|detached CALLS [LOGIN SSH_CONFIG]
"""

import sys
import time


def total():
    import torch
    import torch.distributed as dist

    dist.all_reduce(value := torch.ones(1))
    return value.item()


def total_in_a_new_group():
    import submitit
    import torch.distributed as dist

    submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False)
    dist.init_process_group("gloo")
    return total()


def with_submitit():
    import submitit

    executor = submitit.SlurmExecutor("submitit-logs")
    executor.update_parameters(nodes=2, ntasks_per_node=1, time=10, setup=["export OMP_NUM_THREADS=1"])
    while True:
        job = executor.submit(total_in_a_new_group)
        while not job.done():  # By itself it would look once a second.
            time.sleep(0.02)
        yield job.results()


def with_launchlib(is_detached, login=None, config=None):
    from launchlib import SSH, Launcher, Slurm

    launcher = Launcher(
        Slurm(2, time=10, login=login), ssh=SSH(config_file=config), backend="gloo", echo=False
    )
    while is_detached:
        yield launcher.start(total, detach=True).wait().values
    with launcher.connect() as cluster:
        while True:
            yield cluster.call(total)


if __name__ == "__main__":
    tool, count, *login = sys.argv[1:]
    calls = with_submitit() if tool == "submitit" else with_launchlib(tool == "detached", *login)
    for _ in range(int(count)):
        began = time.perf_counter()
        assert next(calls) == [2, 2]
        print("seconds", time.perf_counter() - began)
    calls.close()
