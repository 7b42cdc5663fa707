"""Real process groups through faults."""

import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from support.etcd import EtcdCluster

from launchlib import Elastic, EnvSpec, Launcher, Output, Policy, RankStarted

EXAMPLE = Path(__file__).parents[2] / "examples" / "elastic.py"
NODE = """
import json, os, sys
from launchlib import Elastic, HostSet, Launcher, Policy

def work():
    import torch, torch.distributed as dist

    total = torch.tensor(dist.get_rank())
    if os.environ["LAUNCHLIB_ATTEMPT"] == "0" and dist.get_rank() == 2:
        raise ValueError("bad batch")
    dist.all_reduce(total)
    return dist.get_rank(), int(total), int(os.environ["LAUNCHLIB_ATTEMPT"])

etcd, address, slots = sys.argv[1:]
elastic = Elastic(2, etcd=etcd, job_id="function", address=address)
print(json.dumps(Launcher(HostSet.local(int(slots)), elastic=elastic, policy=Policy(restarts=1)).call(work)))
"""


@pytest.mark.watchdog(400)
@pytest.mark.allow_leaks("folders")  # Nobody is left to clean a killed host.
@pytest.mark.filterwarnings("ignore:launchlib. leaving out")
def test_the_example_is_killed_at_random_and_ends_with_the_same_weights(network, shared):
    def command(name, every):
        return [shutil.copy(EXAMPLE, shared), name, "--steps=280", f"--save-every={every}"]

    dice, first = random.Random(5), network.hosts[0]
    kills = sorted(dice.sample(range(10, 60), 4))
    launcher = Launcher(
        network.hostset([2, 1]),
        ssh=network.ssh,
        env=EnvSpec(cwd=shared),
        elastic=Elastic(2),
        policy=Policy(restarts=3),
        warm=True,
        echo=False,
    )
    with launcher.connect() as cluster:
        undisturbed = cluster.run(command("undisturbed", 280))
        with cluster.start(command("killed", 7)) as job:
            pids, struck = {}, -1
            for event in job.events():
                if isinstance(event, RankStarted):
                    pids[event.rank] = network.hosts[network.names.index(event.host)].outer_pid(event.pid)
                elif isinstance(event, Output) and kills and event.attempt > struck:
                    steps = [int(word) for word in event.text.partition("saved step")[2].split()[:1]]
                    if steps > kills[:1]:
                        struck = event.attempt
                        del kills[0]
                        if kills:
                            os.kill(dice.choice([*pids.values()]), signal.SIGKILL)
                        else:
                            first.kill()
                            first.revive()
            result = job.wait()
    assert result.attempts == 5
    assert result.plan.hosts == ("node1", "node0")
    assert "start after step 0" not in result.stdout(0)
    weights = {run.stdout(rank).splitlines()[-1] for run in (undisturbed, result) for rank in range(3)}
    assert len(weights) == 1 and weights.pop().startswith("weights ")


@pytest.mark.watchdog(400)
def test_a_function_on_etcd_restarts_through_torchrun_and_the_rank_that_raised_is_blamed(network, tmp_path):
    network.install_launchlib()
    with EtcdCluster(tmp_path, address=network.controller_address) as etcd, contextlib.ExitStack() as stack:
        nodes = []
        for host, slots in zip(network.hosts, [2, 1], strict=False):
            argv = ["python", "-c", NODE, etcd.endpoints[0], host.address, slots]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            nodes.append(stack.enter_context(host.popen(argv, **pipes)))
            stack.callback(nodes[-1].terminate)
        outputs = [node.communicate(timeout=300) for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], outputs
    values = [json.loads(stdout) for stdout, _ in outputs]
    assert list(map(len, values)) == [2, 1]
    assert sorted(values[0] + values[1]) == [[0, 3, 1], [1, 3, 1], [2, 3, 1]]
    for _, stderr in outputs:
        [stopping] = [line for line in stderr.splitlines() if "stopping: " in line]
        assert "rank 2 on" in stopping and "bad batch" in stopping
