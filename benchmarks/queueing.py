"""A first and a repeated call on nodes from Slurm's queue, which is empty and starts jobs at once."""

import importlib.util
import os
import re
import shutil
from pathlib import Path

from measure import PYTHON, WORK, in_turn, run, show
from support import wait_until
from support.hosts import Network
from support.slurm_lab import make_lab

_CALLS = 3


def slurm(repeats):
    def seconds(output):
        wait_until(lambda: not lab.jobs(), 60, "an empty queue")
        return [float(text) for text in re.findall(r"^seconds (\S+)", output, re.M)]

    def on_login(tool, calls):
        return lambda: seconds(lab.run("python", "on_slurm.py", tool, calls, timeout=300).stdout)

    def from_laptop(tool, calls):
        argv = [PYTHON, WORK / "on_slurm.py", tool, calls, lab.login.name, lab.ssh.config_file]
        return lambda: seconds(run(*argv, env={**os.environ, "PATH": lab.callers_path}).stdout)

    with make_lab(Network) as lab:
        home = lab.share_home()
        for host in (lab.login, *lab.nodes):
            host.install_launchlib()  # For cloudpickle, which submitit needs on the nodes.
        shutil.copytree(Path(importlib.util.find_spec("submitit").origin).parent, home / "submitit")
        shutil.copy(WORK / "on_slurm.py", home)
        contestants = {
            "launchlib, from a laptop": from_laptop("launchlib", _CALLS),
            "launchlib, on the login host": on_login("launchlib", _CALLS),
            "submitit, on the login host": on_login("submitit", 2),
            "launchlib, detached, from a laptop": from_laptop("detached", 1),
        }
        figures = in_turn(contestants, repeats)
    first = {label: [calls[0] for calls in runs] for label, runs in figures.items()}
    again = {label: [each for calls in runs for each in calls[1:]] for label, runs in figures.items()}
    show("First call on 2 Slurm nodes, one all_reduce", first)
    show("The same call again", {label: values for label, values in again.items() if values})
