"""Takes the place of the launcher that a command already names."""

from __future__ import annotations

import posixpath
import re
import shlex
from collections.abc import Sequence

import attrs

from launchlib.agent.place import PLACE, SEPARATE_WORLDS
from launchlib.errors import SpecError
from launchlib.planning import script
from launchlib.planning.layout import Layout
from launchlib.planning.program import is_opaque, python_of, words_of
from launchlib.planning.request import Request
from launchlib.spec.command import Argv, ShellText, parse_command
from launchlib.spec.launchers import NOT_PYTHON, LaunchLine, Setting, launcher_in, read_line
from launchlib.spec.options import MCA_OPTIONS, read_options
from launchlib.spec.programs import is_interpreter, python_call, wrapped_python_call
from launchlib.spec.role import Role
from launchlib.spec.shell import Token, scan
from launchlib.spec.statements import Statement, statements
from launchlib.spec.via import Direct, Mpirun, Torchrun

_FATES = {
    "meeting": "launchlib chooses where the ranks meet",
    "output": "each rank's output is in the job's logs",
    "supervision": "launchlib starts, watches and stops the ranks; see Policy",
    "binding": "a host's ranks share its cores",
    "own": "left to the launcher",
    **dict.fromkeys(("module", "no_python", "no_local_rank", "engine", "export"), "kept"),
}
_LOCAL_RANK_FLAGS = {"torch.distributed.launch": "--local-rank", "deepspeed": "--local_rank"}
# What each launcher tells its ranks beyond torchrun's variables.
_VARIABLES = {
    "deepspeed": "CROSS_RANK=$NODE_RANK CROSS_SIZE=$GROUP_WORLD_SIZE LOCAL_SIZE=$LOCAL_WORLD_SIZE",
    "srun": "SLURM_PROCID=$RANK SLURM_LOCALID=$LOCAL_RANK SLURM_NODEID=$NODE_RANK SLURM_NTASKS=$WORLD_SIZE "
    "SLURM_STEP_NUM_TASKS=$WORLD_SIZE SLURM_NTASKS_PER_NODE=$LOCAL_WORLD_SIZE SLURM_NNODES=$GROUP_WORLD_SIZE",
}
# The options with which a wrapper starts its command without the rank's variables.
_FORGETFUL = {
    "env": {"-", "-i", "--ignore-environment"},
    "pixi": {"--clean-env"},
    **{name: {"-e", "--cleanenv", "-C", "--containall"} for name in ("apptainer", "singularity")},
}
_IF_SET = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "TORCHELASTIC_USE_AGENT_STORE")
_PLACE_AGAIN = ["env", *(f"{n}=${n}" for n in PLACE), *(f'${{{n}:+{n}="${n}"}}' for n in _IF_SET)]
_ALL_PER_RANK = (
    "the text uses a rank's number, so all of it runs once per rank; "
    "launch set-up steps first, or move them to EnvSpec(activate=...)"
)


def adopted(request: Request) -> Request:
    """The request as if each command had been written for one rank."""
    for role in request.roles:
        wants_worlds = request.env_of(role).vars.get(SEPARATE_WORLDS) == "1"
        if not (role.service or wants_worlds) and (found := _launch_in(role.command)):
            request = _Adoption(request, role, *found).result()
        elif isinstance(text := role.command, ShellText) and text.per_rank and text.problem:
            request = attrs.evolve(request, notes=(*request.notes, _ALL_PER_RANK))
    return request


def _launch_in(command: Argv | ShellText) -> tuple[str, list[Statement], Statement] | None:
    """The command as text, its statements, and the one that starts a launcher."""
    if isinstance(command, Argv):
        if not launcher_in(command.words):
            return None
        folder = f"cd {script.path(command.cwd)} && " if command.cwd else ""
        text = folder + shlex.join(command.words)
    else:
        text = command.text
    found = statements(scan(text).tokens)
    launches = [one for one in found if one.words and launcher_in(one.argv)]
    if launches and isinstance(command, ShellText) and command.problem:
        raise SpecError(command.problem)
    return (text, found, launches[0]) if launches else None


class _Adoption:
    def __init__(self, request: Request, role: Role, text: str, found: list[Statement], launch: Statement):
        self._request, self._role, self._text = request, role, text
        self._launch, self._index = launch, found.index(launch)
        self._via, self._policy = request.via_of(role), request.policy
        self._layout = Layout(request, request.env_of(role).vars, found[: self._index])
        self._variables = [self._raw(word) for word in launch.assignments]
        self._fates: dict[str, list[str]] = {}  # The options that share each.
        self._warnings: list[str] = []
        self._stays = False

    def result(self) -> Request:
        request, launchers = self._request, _launchers(self._launch.words)
        command = self._command(self._rewritten(self._launch.words))
        if (
            self._via == Torchrun()
            and not (python_of(command) or (isinstance(command, ShellText) and not is_opaque(command)))
            and (self._stays or wrapped_python_call(words_of(command)))
        ):
            self._via = Direct()  # torchrun would need torch outside whatever environment the line enters.
        hosts, conflicts = self._layout.settle()
        role = attrs.evolve(self._role, command=command, via=self._via)
        if self._stays and all(host.slots for host in hosts):
            role = attrs.evolve(role, env=role.env | {SEPARATE_WORLDS: "0"})
        if len(request.roles) > 1 and hosts != request.hosts:  # The hosts are the other roles' too.
            role, hosts = attrs.evolve(role, per_host=role.per_host or hosts[0].slots), request.hosts
        head = f"launchlib takes the place of {' and '.join(launchers)}"
        head += ", which each rank runs up to where it would start workers" if self._stays else ""
        fates = (f"{', '.join(labels)}: {fate}" for fate, labels in self._fates.items())
        return attrs.evolve(
            request,
            roles=tuple(role if one is self._role else one for one in request.roles),
            hosts=hosts,
            policy=self._policy,
            notes=(*request.notes, "\n  ".join([head, *fates])),
            conflicts=(*request.conflicts, *conflicts, *self._warnings),
        )

    def _note(self, label: str, fate: str) -> None:
        self._fates.setdefault(fate, []).append(label)

    def _raw(self, *words: Token) -> str:
        return " ".join(self._text[word.start : word.end] for word in words)

    def _command(self, words: list[str]) -> Argv | ShellText:
        text, launch, old = self._text, self._launch, self._role.command
        redirects = [
            self._raw(token)
            for token in scan(text).tokens
            if token.kind == "redirect" and launch.start < token.start < launch.words[-1].end
        ]
        # A launcher overrules the line's own idea of where a rank stands.
        variables = [word for word in self._variables if word.partition("=")[0] not in PLACE]
        text = (
            text[: launch.start] + " ".join([*variables, *words, *redirects]) + text[launch.words[-1].end :]
        )
        new = parse_command(text, training=self._index)
        return attrs.evolve(new, env={**{k: v for k, v in old.env.items() if k not in PLACE}, **new.env})

    def _rewritten(self, words: Sequence[Token]) -> list[str]:
        """The words for one rank, as shell text."""
        raw = [self._raw(word) for word in words]
        if not (line := read_line(words)):
            return raw
        wrapper = [*raw[: line.start], *self._after_wrapper(line, [w.text for w in words[: line.start]])]
        program = words[len(words) if line.program is None else line.program :]
        starts_launchers = line.launcher == "srun" and bool(launcher_in([word.text for word in program]))
        if line.launcher in ("mpirun", "horovodrun"):
            self._use_mpirun(words[line.start] if line.launcher == "mpirun" else None, program)
        for setting in line.settings:
            self._note(self._label(setting), self._apply(line, setting, program))
        if line.program is None:
            self._stays = True
            return raw
        if line.launcher in _VARIABLES and not starts_launchers:
            self._variables += _VARIABLES[line.launcher].split()
        if line.launcher == "deepspeed":
            self._note(".deepspeed_env", "not read; pass EnvSpec.from_file('.deepspeed_env')")
        if line.launcher in NOT_PYTHON:
            return [*wrapper, *self._rewritten(program)]
        target, *arguments = raw[line.program :]
        if arguments[:1] == ["--"]:  # These launchers use argparse, which drops it.
            del arguments[0]
        if line.launcher in _LOCAL_RANK_FLAGS and not line.has("no_local_rank"):
            arguments.insert(0, f"{_LOCAL_RANK_FLAGS[line.launcher]}=$LOCAL_RANK")
        python = (
            [] if line.has("no_python") else [self._interpreter(words, line), *["-m"] * line.has("module")]
        )
        return [*wrapper, *python, target, *arguments]

    def _interpreter(self, words: Sequence[Token], line: LaunchLine) -> str:
        """The one that would have run the launcher."""
        first = words[line.start]
        if is_interpreter(first.text):
            call = python_call(["python", *(word.text for word in words[line.start + 1 :])])
            return " ".join([self._raw(first), *map(shlex.quote, call.options if call else ())])
        folder, name = posixpath.split(first.text)
        if folder and not folder.endswith(".local/bin"):  # pip install --user puts no Python there.
            return "python3".join(self._raw(first).rsplit(name, 1))
        # Only a leading `python` stands for the host's interpreter, and not every environment has that name.
        command = self._role.command
        after_setup = isinstance(command, ShellText) and command.training and command.training.after_setup
        return "python3" if line.start or after_setup else "python"

    def _use_mpirun(self, named: Token | None, program: Sequence[Token]) -> None:
        if any(word.text == ":" for word in program):
            raise SpecError("a lone : starts a second program under mpirun; give each its own Role instead")
        self._via = self._via if isinstance(self._via, Mpirun) else Mpirun()
        if named and self._via.program == "mpirun":
            if named.expands:
                raise SpecError(f"only the shell knows where {named.text} is; write its path out")
            self._via = attrs.evolve(self._via, program=named.text)

    def _label(self, setting: Setting) -> str:
        if setting.about in ("export", "export_all"):  # The value may be a secret.
            return f"{setting.option.flag} {setting.value.partition('=')[0]}"
        return " ".join(" ".join(word.text for word in setting.words).split())

    def _apply(self, line: LaunchLine, setting: Setting, program: Sequence[Token]) -> str:
        """Gives what became of the option."""
        about, option, label = setting.about, setting.option, self._label(setting)
        argv = [word.text for word in program]
        # Its processes are then one launcher for each node, and not the ranks.
        is_outer = line.launcher in NOT_PYTHON and bool(launcher_in(argv))
        is_outer |= line.launcher == "srun" and _is_script(argv, setting)
        if is_outer and about in ("total", "per_host", "task_gpus"):
            return "meant for the launcher on each node"
        if ranks := re.fullmatch(r"ppr:(\d+):node", setting.value) if option.name == "map-by" else None:
            return self._layout.take("per_host", label, ranks[1])
        if about == "include":
            return self._include(label, setting.value)
        if about in Layout.ABOUT:
            return self._layout.take(about, label, setting.value)
        if about == "restarts":
            return self._restarts(label, setting.value)
        if about == "filter":
            can_filter = isinstance(self._via, Torchrun) and not any(word.expands for word in setting.words)
            about = "engine" if can_filter else "output"
        if about == "export" and (len(option.values) > 1 or "=" in setting.value):
            self._variables.append(self._assignment(setting))
            return _FATES["meeting" if setting.value.partition("=")[0] in PLACE else "export"]
        if option.name in MCA_OPTIONS and setting.value.startswith("plm"):
            return "mpirun's daemons start through launchlib's own logins"
        if about in ("engine", "export") and line.program is not None:
            return self._pass_on(line, setting)
        if about == "mpi":
            if setting.value != "none":
                self._use_mpirun(None, ())
            return "through mpirun" if setting.value != "none" else "kept"
        if about == "export_all" and setting.value == "ALL":
            return "ranks get their host's variables; EnvSpec(forward=...) adds the caller's"
        if about in _FATES:
            return _FATES["own" if about == "engine" else about]
        remedy = "set the variables in EnvSpec"
        if about == "task_gpus":
            remedy = "write CUDA_VISIBLE_DEVICES=$LOCAL_RANK before the command"
        raise SpecError(
            f"launchlib takes the place of {line.launcher}, and cannot honour its {label}; {remedy}"
        )

    def _assignment(self, setting: Setting) -> str:
        """``-x NAME=value`` or ``-genv NAME value``, for each host's shell to expand."""
        last, name = setting.words[-1], setting.value.partition("=")[0]
        if not last.expands:
            return f"{name}={shlex.quote('='.join(setting.option.values).partition('=')[2])}"
        raw = self._raw(last)
        return f"{name}={raw if len(setting.option.values) > 1 else raw.replace(f'{name}=', '', 1)}"

    def _pass_on(self, line: LaunchLine, setting: Setting) -> str:
        via, flag = self._via, setting.option.flag
        if isinstance(via, Direct) or (isinstance(via, Mpirun) and line.launcher not in NOT_PYTHON):
            if setting.option.name == "role":
                return f"has no effect with via={via.name!r}"
            raise SpecError(f"only torchrun can honour {flag}; leave it out, or use via='torchrun'")
        if any(word.expands for word in setting.words):
            raise SpecError(
                f"{line.launcher}'s {flag} is passed on before any shell runs; write its value out"
            )
        self._via = attrs.evolve(via, options=(*via.options, *(word.text for word in setting.words)))
        return "the caller's value, or else the host's" if setting.about == "export" else "kept"

    def _include(self, label: str, value: str) -> str:
        """DeepSpeed's ``HOST[:GPU,...]``, joined by ``@``."""
        names, _, lists = zip(*(part.partition(":") for part in value.split("@")), strict=True)
        if len(set(lists)) > 1 or "$" in value:
            raise SpecError(
                f"launchlib takes the place of deepspeed, and cannot honour its {label}; name the hosts, "
                "and choose their GPUs with CUDA_VISIBLE_DEVICES in Host(env=...) or before the command"
            )
        fate = self._layout.take("hosts", label, ",".join(names))
        if not lists[0]:
            return fate
        self._variables.append(f"CUDA_VISIBLE_DEVICES={shlex.quote(lists[0])}")
        self._layout.take("per_host", label, str(len(lists[0].split(","))))
        return f"CUDA_VISIBLE_DEVICES={lists[0]} on every host"

    def _restarts(self, label: str, value: str) -> str:
        value = self._layout.expanded(value)
        if value.isdecimal() and not self._policy.restarts:
            self._policy = attrs.evolve(self._policy, restarts=int(value))
        fate = f"Policy(restarts={self._policy.restarts})"
        if value != str(self._policy.restarts):
            self._warnings.append(f"the line has {label}, but the job runs with {fate}")
        return fate

    def _after_wrapper(self, line: LaunchLine, words: Sequence[str]) -> list[str]:
        """The launcher set a rank's place inside the wrapper, which may drop or change it."""
        if not words:
            return []
        program = posixpath.basename(words[0])
        self._note(program, "kept, around each rank")
        if program in ("nsys", "ncu"):
            outputs = (o.values[0] for o in read_options(words) if o.name in ("o", "output") and o.values)
            self._warnings += [
                f"each rank runs {words[0]}, so all write to {name}; write -o {name}.%q{{RANK}}"
                for name in outputs
                if "%" not in name and "RANK" not in name
            ]
        is_sudo = program == "sudo" and {"-E", "--preserve-env"}.isdisjoint(words)
        forgets = is_sudo or not _FORGETFUL.get(program, set()).isdisjoint(words)
        if forgets and line.launcher in NOT_PYTHON:
            raise SpecError(
                f"{program} would run around each rank, and drop what {line.launcher} tells it; "
                "leave it out, or have it keep the environment"
            )
        return _PLACE_AGAIN if forgets or any(word.partition("=")[0] in PLACE for word in words) else []


def _launchers(words: Sequence[Token]) -> list[str]:
    line = read_line(words)
    if line and line.launcher in NOT_PYTHON:
        return [line.launcher, *_launchers(words[line.program :])]
    return [line.launcher] if line else []


def _is_script(argv: Sequence[str], setting: Setting) -> bool:
    """One task on each node that runs a shell script is nearly always there to start a launcher."""
    is_shell = argv[0] in ("bash", "sh") or argv[0].endswith(".sh") or argv[0].startswith("$")
    return is_shell and not is_interpreter(argv[0]) and (setting.about, setting.value) == ("per_host", "1")
