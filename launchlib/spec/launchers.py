"""Reads another launcher's command line: its options, and where the program that it runs begins."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence

import attrs

from launchlib.errors import SpecError
from launchlib.spec.options import MCA_OPTIONS, Option
from launchlib.spec.programs import is_interpreter, is_wrapper, only_asks, python_call
from launchlib.spec.shell import Token

# Each launcher's options, by what they are about. An option takes one value for each = after its name.
_TORCHRUN = {
    "per_host": "nproc-per-node=",
    "nodes": "nnodes=",
    "meeting": """standalone node-rank= master-addr= master-port= local-addr= rdzv-backend= rdzv-endpoint=
        rdzv-id= rdzv-conf=""",
    "output": """log-dir= logdir= redirects= r= tee= t= logs-specs=
        duplicate-stdout-filters= duplicate-stderr-filters= event-log-handler=""",
    "supervision": "monitor-interval= start-method= run-path shutdown-timeout= signals-to-handle=",
    "filter": "local-ranks-filter=",
    "restarts": "max-restarts=",
    "engine": "role= numa-binding= virtual-local-rank",
    "module": "m module",
    "no_python": "no-python",
}
_MPIRUN = {
    "total": "np= n= c=",
    "per_host": "N= npernode= ppn= perhost=",
    "hosts": "H= host= hosts=",
    "hostfile": "hostfile= machinefile= f=",
    "output": "tag-output timestamp-output output= output-filename= l prepend-rank q quiet v verbose",
    "supervision": "allow-run-as-root prefix= launcher= bootstrap=",
    "export": "x= genv== env==",
    "engine": """bind-to= map-by= rank-by= cpu-set= cpu-list= report-bindings display-map oversubscribe
        display-allocation use-hwthread-cpus genvlist= envlist= iface= """
    + " ".join(f"{name}==" for name in MCA_OPTIONS),
}
_OPTIONS = {
    "torchrun": _TORCHRUN,
    "torch.distributed.launch": {**_TORCHRUN, "no_local_rank": "use-env"},
    "tune run": _TORCHRUN,
    "mpirun": _MPIRUN,
    "horovodrun": {
        "total": "np= num-proc=",
        "hosts": "H= hosts=",
        "hostfile": "hostfile=",
        "output": "verbose output-filename= log-level=",
        "supervision": "mpi start-timeout= disable-cache",
    },
    "deepspeed": {
        "per_host": "num-gpus= num-accelerators=",
        "nodes": "num-nodes=",
        "include": "include= i=",
        "hostfile": "hostfile= H=",
        "meeting": "master-addr= master-port= node-rank=",
        "output": "enable-each-rank-log= log-level= quiet q",
        "supervision": "launcher= no-ssh no-ssh-check force-multi save-pid",
        "module": "module",
        "no_python": "no-python",
        "no_local_rank": "no-local-rank",
    },
    "accelerate launch": {
        "total": "num-processes=",
        "nodes": "num-machines=",
        "meeting": "machine-rank= main-process-ip= main-process-port= same-network rdzv-backend= rdzv-conf=",
        "restarts": "max-restarts=",
        "own": "m module no-python cpu multi-gpu use-fsdp use-deepspeed debug",
    },
    "srun": {
        "total": "ntasks= n=",
        "per_host": "ntasks-per-node= tasks-per-node=",
        "nodes": "nodes= N=",
        "hosts": "nodelist= w=",
        "allocation": """partition= p= account= A= qos= q= time= t= gres= gpus= G= gpus-per-node= mem=
            mem-per-cpu= mem-per-gpu= constraint= C= reservation= exclude= x= jobid=""",
        "binding": "cpus-per-task= c= cpus-per-gpu= cpu-bind= mem-bind= hint= exclusive exact overlap",
        "task_gpus": "gpus-per-task= gpu-bind=",
        "output": "output= o= error= e= label l unbuffered u verbose v quiet Q job-name= J=",
        "supervision": "kill-on-bad-exit K wait= W=",
        "mpi": "mpi=",
        "export_all": "export=",
    },
}
_PROGRAMS = {
    **dict.fromkeys(("mpiexec", "orterun", "prterun"), "mpirun"),
    **{name: name for name in _OPTIONS if "." not in name},
}
_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torch.distributed.launch",
    "deepspeed.launcher.runner": "deepspeed",
    "accelerate.commands.launch": "accelerate launch",
}
#: These read files of their own to learn what to run, so they stay, and the rank's hook does the rest.
_STAYING = ("accelerate launch", "tune run")
#: The hook cannot see into these.
NOT_PYTHON = ("mpirun", "horovodrun", "srun")
_NAMES_SOMETHING = ("-n", "--name", "-p", "--with", "--extra", "--group")  # Of wrappers: conda run -n x.


@attrs.frozen
class Setting:
    """An option, what it is ``about``, and the words that spelled it."""

    about: str
    option: Option
    words: tuple[Token, ...]

    @property
    def value(self) -> str:
        return "".join(self.option.values[:1])


@attrs.frozen
class LaunchLine:
    """``words[start:]`` start the launcher, and ``words[program:]`` are what it runs.

    ``program`` is None if the launcher has to stay, because only it or the shell can tell.
    """

    launcher: str
    start: int
    settings: tuple[Setting, ...]
    program: int | None

    def has(self, about: str) -> bool:
        return any(setting.about == about for setting in self.settings)


def launcher_in(words: Sequence[str]) -> tuple[str, int, int] | None:
    """The launcher that the words start, even behind a wrapper, and the span of the words that name it."""
    if only_asks(words):
        return None
    for index, word in enumerate(words if is_wrapper(words) else words[:1]):
        if index and ("=" in word or (words[index - 1] in _NAMES_SOMETHING and words[0] != "time")):
            continue
        if call := python_call(["python" if is_interpreter(word) else word, *words[index + 1 :]]):
            if call.kind == "module" and call.target in _MODULES:
                return _MODULES[call.target], index, len(words) - len(call.args)
            if call.interpreter or not index:
                return None
        program = re.sub(r"\.(hydra|mpich|openmpi)$", "", posixpath.basename(word))
        for name in (program, " ".join([program, *words[index + 1 : index + 2]])):
            if name in _PROGRAMS:
                return _PROGRAMS[name], index, index + len(name.split())
    return None


def read_line(words: Sequence[Token]) -> LaunchLine | None:
    if not (found := launcher_in([word.text for word in words])):
        return None
    launcher, start, at = found
    settings = []
    while at < len(words) and words[at].text.startswith("-"):
        if words[at].text == "--":
            at += 1
            break
        settings.append(_setting(launcher, words[at:]))
        at += len(settings[-1].words)
    if at == len(words) and settings and settings[-1].about == "own" and len(settings[-1].words) > 1:
        return LaunchLine(launcher, start, tuple(settings), None)  # What passed for a value is the script.
    if at == len(words):
        raise SpecError(f"{launcher} is given nothing to run; add the script, as in 'train.py'")
    word = words[at]
    is_a_path = "/" in word.shape or word.text.endswith((".py", ".sh"))
    may_be_options = word.expands and not (is_a_path or is_interpreter(word.text))
    if launcher in NOT_PYTHON:
        if may_be_options and at + 1 < len(words):
            raise SpecError(
                f"cannot tell whether {word.text} holds options of {launcher} or its program; "
                "write it out, or leave it out"
            )
        return LaunchLine(launcher, start, tuple(settings), at)
    return LaunchLine(
        launcher, start, tuple(settings), None if may_be_options or launcher in _STAYING else at
    )


def _setting(launcher: str, words: Sequence[Token]) -> Setting:
    """The option that the words begin with."""
    known = {
        entry.rstrip("="): (about, entry.count("="))
        for about, entries in _OPTIONS[launcher].items()
        for entry in entries.split()
    }
    flag, equals, attached = words[0].text.partition("=")
    if launcher == "srun" and re.fullmatch(r"-[^-].+", words[0].text):  # As in -N2.
        flag, equals, attached = words[0].text[:2], "=", words[0].text[2:]
    name = Option(flag, ()).name
    longer = [one for one in known if one.startswith(name)] if flag.startswith("--") else []
    if name not in known and len(longer) == 1 and launcher != "mpirun":
        name = longer[0]
    if name in known:
        about, count = known[name]
    elif launcher == "accelerate launch":  # It has a hundred more, and reads them itself.
        following = "".join(word.text for word in words[1:2])
        about, count = "own", int(not following.startswith("-") and not following.endswith(".py"))
    else:
        remedy = _remedy(launcher, name)
        raise SpecError(f"launchlib takes the place of {launcher}, and cannot honour its {flag}; {remedy}")
    values = [attached] if equals else []
    if about == "export" and "=" in "".join(word.text for word in words[1:2]):
        count = 1
    taken = words[1 : 1 + max(count - len(values), 0)]
    values += [word.text for word in taken]
    if len(values) < count:
        raise SpecError(f"{launcher}'s {flag} needs a value")
    return Setting(about, Option(flag, tuple(values)), (words[0], *taken))


def _remedy(launcher: str, name: str) -> str:
    if name in ("wdir", "wd", "chdir", "D"):
        return "begin the command with 'cd FOLDER &&' instead"
    if name in ("ssh-port", "launcher-args"):
        return "describe the login with Host(port=...) or SSH(...) instead"
    if name in ("exclude", "e"):
        return "name the hosts to use instead, and set CUDA_VISIBLE_DEVICES"
    if name == "venv-script":
        return "use EnvSpec(activate='source FILE') instead"
    takers = {
        "torchrun": "via=Torchrun(...)",
        "mpirun": "via=Mpirun(...)",
        "srun": "HostSet.with_srun_options",
    }
    return f"leave it out, or pass it with {takers[launcher]}" if launcher in takers else "leave it out"
