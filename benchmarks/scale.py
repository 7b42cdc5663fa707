"""Many hosts, and much output."""

import contextlib
import os
import subprocess
import time
import tracemalloc

from measure import PYTHON, WORK, cpu_of_children, in_turn, run, show, timed
from support import MPIRUNS
from support.hosts import Network

from launchlib import Launcher

# What Paramiko agrees on. OpenSSH's defaults cost more, the post-quantum key exchange above all.
SAME_CRYPTO = "-o KexAlgorithms=curve25519-sha256 -o Ciphers=aes128-gcm@openssh.com"


def pdsh(network, names, command, **options):
    env = {**os.environ, "PDSH_SSH_ARGS_APPEND": f"-F {network.ssh.config_file} {SAME_CRYPTO}"}
    return run(
        "pdsh", "-S", "-R", "ssh", "-f", len(names), "-w", ",".join(names), command, env=env, **options
    )


def trivial_job(network, count):
    launcher = Launcher(network.hostset(1, count), ssh=network.ssh, via="direct", backend=None)
    return timed(lambda: launcher.run(["true"]))


def hosts(repeats):
    with Network(64, trust=True, resolvable=True) as network:
        mpirun = [MPIRUNS["openmpi4"], "--allow-run-as-root", "--host", ",".join(network.names)]
        mpirun += ["--mca", "plm_rsh_args", f"-F {network.ssh.config_file} {SAME_CRYPTO}"]
        mpirun += ["--mca", "oob_tcp_if_include", f"{network.controller_job_address[:-1]}0/16"]
        mpirun += ["--mca", "plm_rsh_no_tree_spawn", "1", "true"]  # Hosts cannot use the ssh configuration.
        contestants = {
            "launchlib": trivial_job(network, 64),
            "pdsh": timed(lambda: pdsh(network, network.names, "true")),
            "mpirun": timed(lambda: run(*mpirun)),
        }
        show("`true` on 64 SSH hosts", in_turn(contestants, repeats))
        asking = [("ssh", "-G", "-F", network.ssh.config_file, name) for name in network.names]
        own = {
            "launchlib": contestants["launchlib"],
            "launchlib on one host": trivial_job(network, 1),
            "ssh -G for each host": lambda: [run(*argv) for argv in asking],
            "pdsh": contestants["pdsh"],
        }
        seconds = in_turn({label: cpu_of_children(action) for label, action in own.items()}, repeats)
        show("The same: CPU time on the calling machine", seconds)
        further = [(many - one) / 63 for many, one in zip(*list(seconds.values())[:2], strict=True)]
        show("The same, for each host after the first", {"launchlib": further}, "ms")


def more_hosts(repeats):
    with Network(200) as network:
        jobs = {count: trivial_job(network, count) for count in (20, 200)}
        per_host = {f"{n} hosts": lambda n=n, job=job: job() / n for n, job in jobs.items()}
        show("The same with launchlib, for each host", in_turn(per_host, repeats), "ms")
        show("CPU time on the calling machine", in_turn({"200 hosts": cpu_of_children(jobs[200])}, repeats))


def lines(megabytes):
    return f"yes {'x' * 99} | head -c {megabytes}000000"


def output(repeats):
    def echo(megabytes):
        launcher = Launcher("node0:1", ssh=network.ssh, via="direct", backend=None)
        with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
            launcher.run(["sh", "-c", lines(megabytes)])

    with Network(1) as network:
        contestants = {
            "launchlib": timed(lambda: echo(100)),
            "pdsh": timed(lambda: pdsh(network, ["node0"], lines(100), stdout=subprocess.DEVNULL)),
            "launchlib, with no output": timed(lambda: echo(0)),
            "pdsh, with no output": timed(lambda: pdsh(network, ["node0"], lines(0))),
        }
        show("100 MB of labelled 100-byte lines from one host", in_turn(contestants, repeats))


def output_memory(repeats):
    def peaks_for(megabytes):
        argv = PYTHON, WORK / "stream.py", network.ssh.config_file, "node0", lines(megabytes)
        return list(map(float, run(*argv, stdout=subprocess.DEVNULL).stderr.split()[-2:]))

    with Network(1) as network:
        peaks = {megabytes: peaks_for(megabytes) for megabytes in (100, 1000)}
    for index, whose in enumerate(("caller", "controller")):
        show(f"Peak memory of the {whose}", {f"{mb} MB": [peak[index]] for mb, peak in peaks.items()}, "MB")


def plan(repeats):
    def make(count):
        return Launcher(f"gpu[1-{count}]:8").plan("python train.py")

    def seconds(count):
        began = time.perf_counter()
        make(count)
        return (time.perf_counter() - began) / count

    def kilobytes(count):
        tracemalloc.start()
        make(count)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak / 1024 / count

    for what, measure, unit, times in (("time", seconds, "us", repeats), ("memory", kilobytes, "kB", 1)):
        sizes = {f"{count} hosts": lambda m=measure, count=count: m(count) for count in (1000, 10000)}
        show(f"Plan with 8 slots, {what} for each host", in_turn(sizes, times), unit)
