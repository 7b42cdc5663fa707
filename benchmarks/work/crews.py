"""Four live ranks of launchlib or of a peer. Each line of input names a task, and is answered with seconds.

Usage: crews.py NAME [PLACE], where the place is JSON that says how to reach another host.
A task is done several times, and the median counts.
Whoever gets an array reads all of it, so that nobody gains by putting the work off.
"""

import contextlib
import json
import statistics
import sys
import time

import numpy

RANKS = 4


def nothing():
    pass


def add_up(data):
    return int(numpy.asarray(data).sum())


def kept(megabytes):
    """Made once, in the round that is not timed."""
    arrays = vars(sys).setdefault("arrays", {})
    if megabytes not in arrays:
        arrays[megabytes] = numpy.ones(megabytes * 125_000, numpy.int64)
    return arrays[megabytes]


@contextlib.contextmanager
def launchlib(config=None, host="localhost", backend="auto"):
    from launchlib import SSH, Launcher

    with Launcher(f"{host}:{RANKS}", ssh=SSH(config_file=config), backend=backend).session() as session:
        yield session.call


@contextlib.contextmanager
def monarch(address=None):
    from monarch import actor

    class Worker(actor.Actor):
        @actor.endpoint
        def call(self, name, *arguments):
            return functions[name](*arguments)

    functions = {function.__name__: function for function in (nothing, add_up, kept)}
    if address:
        actor.enable_transport(address["own"])
        hosts = actor.attach_to_workers(ca="trust_all_connections", workers=[address["worker"]])
    else:
        hosts = actor.this_host()
    workers = hosts.spawn_procs(per_host={"gpus": RANKS}).spawn("workers", Worker)
    yield lambda function, *arguments: list(workers.call.call(function.__name__, *arguments).get().values())


@contextlib.contextmanager
def ray():
    import ray

    @ray.remote(num_cpus=0)
    class Worker:
        def call(self, name, *arguments):
            return functions[name](*arguments)

    def call(function, *arguments):
        shared = [each if isinstance(each, int) else ray.put(each) for each in arguments]
        return ray.get([worker.call.remote(function.__name__, *shared) for worker in workers])

    functions = {function.__name__: function for function in (nothing, add_up, kept)}
    with ray.init("local", include_dashboard=False, log_to_driver=False):
        workers = [Worker.remote() for _ in range(RANKS)]
        yield call


def prepare(call, task, megabytes):
    if task == "empty":
        return lambda: call(nothing) == [None] * RANKS
    if task == "back":
        return lambda: sum(map(add_up, call(kept, megabytes))) == RANKS * megabytes * 125_000
    data = kept(megabytes)
    if task == "tensor":
        import torch

        data = torch.from_numpy(data)
    return lambda: call(add_up, data) == [len(data)] * RANKS


def main(name, place="{}"):
    with globals()[name](**json.loads(place)) as call:
        for line in sys.stdin:
            task, megabytes, times = line.split()
            action, seconds = prepare(call, task, int(megabytes)), []
            for _ in range(int(times)):
                began = time.perf_counter()
                assert action()
                seconds.append(time.perf_counter() - began)
            print("seconds", statistics.median(seconds), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
