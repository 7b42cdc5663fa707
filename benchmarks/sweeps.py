"""Many small jobs through a pool."""

from measure import in_turn, show, timed

from launchlib import Launcher

TRIALS = 100


def pool(repeats):
    def trial(number):
        import torch
        import torch.distributed as dist

        value = torch.tensor(number)
        dist.all_reduce(value)
        return value.item()

    def sweep(via):
        with Launcher("localhost:4", via=via, echo=False).connect() as cluster:
            assert cluster.pool(2).map(trial, range(TRIALS)) == [[2 * n] * 2 for n in range(TRIALS)]

    contestants = {via: timed(lambda via=via: sweep(via)) for via in ("torchrun", "direct")}
    show(f"{TRIALS} two-rank trials on four slots, from connect() on", in_turn(contestants, repeats))
