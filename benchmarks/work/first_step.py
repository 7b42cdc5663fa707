"""Prints the seconds from before the import to the first DDP step of 8 ranks, and then those of a second job.

Usage: first_step.py NAME
"""

import sys
import tempfile
import time

RANKS = 8


def step():
    import torch

    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(8, 8)).sum().backward()
    optimizer.step()
    return time.time()


def launchlib():
    from launchlib import Launcher

    with Launcher(f"localhost:{RANKS}").connect() as cluster:
        for _ in range(2):
            yield cluster.call(step)


def monarch():
    from monarch import actor, spmd

    class Worker(actor.Actor):
        @actor.endpoint
        def train(self):
            return step()

    for _ in range(2):
        processes = actor.this_host().spawn_procs(per_host={"gpus": RANKS})
        spmd.setup_torch_elastic_env(processes)
        moments = list(processes.spawn("workers", Worker).train.call().get().values())
        processes.stop().get()
        yield moments


def ray():
    import ray
    from ray import train
    from ray.train.torch import TorchTrainer

    def note_the_step():
        with open(f"{folder}/{train.get_context().get_world_rank()}", "w") as file:
            print(step(), file=file)

    def moment(rank):
        with open(f"{folder}/{rank}") as file:
            return float(file.read())

    # With more CPUs than the machine has, Ray would start so many idle workers.
    scaling = train.ScalingConfig(num_workers=RANKS, resources_per_worker={"CPU": 0.1})
    with (
        tempfile.TemporaryDirectory() as folder,
        ray.init("local", include_dashboard=False, log_to_driver=False),
    ):
        for _ in range(2):
            storage = train.RunConfig(storage_path=folder)
            TorchTrainer(note_the_step, scaling_config=scaling, run_config=storage).fit()
            yield [moment(rank) for rank in range(RANKS)]


def main(name):
    began, jobs = time.time(), globals()[name]()
    first, again = max(next(jobs)) - began, time.time()
    next(jobs)
    print("seconds", first, time.time() - again, flush=True)
    jobs.close()


if __name__ == "__main__":
    main(sys.argv[1])
