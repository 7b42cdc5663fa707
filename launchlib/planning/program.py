"""What one rank runs, given the user's command and the host's interpreter."""

from __future__ import annotations

import posixpath
import re
import shlex

import attrs

from launchlib.agent.place import PLACE
from launchlib.spec.command import ALIASES, Argv, PythonCall, ShellText, python_call
from launchlib.spec.facts import HostFacts
from launchlib.spec.programs import wrapped_python_call
from launchlib.spec.shell import scan

# --norc: under sshd bash would read ~/.bashrc again, which may print, and undo the job's variables.
BASH = ("bash", "--norc", "-o", "pipefail", "-c")
_ANY_PYTHON = (None, "python", "python3")
_LOCALS = "LAUNCHLIB_LOCALS"


@attrs.frozen
class Program:
    """Either ``words``, or ``shell`` text cut at the training command.

    ``python`` is the interpreter that runs torchrun: a path, or shell text if there is a shell.
    """

    python: str
    words: tuple[str, ...] = ()
    shell: tuple[str, str] | None = None
    assigned: tuple[str, ...] = ()

    def wrapped_in(self, wrapper: tuple[str, ...]) -> Program:
        if self.shell and wrapper:
            return attrs.evolve(self, shell=(self.shell[0], f"{shlex.join(wrapper)} {self.shell[1]}"))
        return attrs.evolve(self, words=wrapper + self.words)


def python_of(command: Argv | ShellText) -> PythonCall | None:
    """The Python call that the command is, if no shell stands around it."""
    return python_call(command.words) if isinstance(command, Argv) else None


def named_interpreter(command: Argv | ShellText) -> str | None:
    """The interpreter that the command insists on. A plain ``python`` means the host's."""
    call = python_of(command)
    return call.interpreter if call and call.interpreter not in _ANY_PYTHON else None


def words_of(command: Argv | ShellText) -> tuple[str, ...]:
    """Those of the training command."""
    return command.words if isinstance(command, Argv) else command.training.words if command.training else ()


def scripts_of(command: Argv | ShellText) -> list[str]:
    """The paths, from the working folder, at which the script that the ranks run may lie."""
    words = words_of(command)
    call = wrapped_python_call(words)
    if call and call.kind == "module":
        return [call.target.replace(".", "/") + ending for ending in (".py", "/__main__.py")]
    if call:
        return [call.target] if call.kind == "script" else []
    if words and posixpath.basename(words[0]) in ("bash", "sh"):
        return [word for word in words[1:2] if not word.startswith("-")]
    return [word for word in words[:1] if "/" in word]


def is_opaque(command: Argv | ShellText) -> bool:
    """Whether shell text may reach packages that the host's interpreter does not have."""
    if isinstance(command, Argv):
        return False
    call = python_call(command.training.words) if command.training else None
    return (
        not command.training
        or command.training.after_setup
        or not call
        or call.interpreter not in _ANY_PYTHON
    )


def program_for(command: Argv | ShellText, via: str, host: HostFacts) -> Program:
    if isinstance(command, Argv):
        call, words = python_call(command.words), command.words
        return Program(host.python, (host.python, *words[bool(call.interpreter) :]) if call else words)
    training, text = command.training, command.text
    python = "python" if host.has_plain_python else shlex.quote(host.python)
    if training is None:
        return _per_rank(host, text)
    call = python_call(training.words)
    first_word = text[training.start : training.end]
    before, after = text[: training.start], text[training.end :]
    if call and call.interpreter is None:
        first_word = f"{python} {first_word}"
    elif call and call.interpreter == "python" and not training.after_setup:
        first_word = python
    elif call:
        python = first_word
    is_python = wrapped_python_call(training.words) or training.starts_launcher
    if command.per_rank or (via == "direct" and not is_python):
        return _per_rank(host, before + first_word + after)
    if not training.per_rank:
        shell = _on_a_host(text) + before, first_word + after
        return Program(python, shell=shell, assigned=training.assigned)
    start, stop = training.per_rank
    statement = text[start : training.start] + first_word + text[training.end : stop]
    before, assigned = _on_a_host(text[:start] + text[stop:]) + text[:start], training.assigned
    # The text need not have exported what the statement uses.
    used = scan(statement).variables | {*(assigned if training.words[0] == "eval" else ())}
    if names := sorted(used - {*PLACE, *ALIASES}):
        before += f'{_LOCALS}="$(declare -p {" ".join(names)} 2>/dev/null)" '
        statement = f'eval "${_LOCALS}" 2>/dev/null; unset {_LOCALS}; {statement}'
        assigned += (_LOCALS,)
    own = shlex.join(_per_rank(host, statement).words)
    own += ' bash "$@"' if re.search(r"\$\{?[@*1-9]", statement) else ""
    return Program(shlex.quote(host.python), shell=(before, own + text[stop:]), assigned=assigned)


def _per_rank(host: HostFacts, text: str) -> Program:
    return Program(host.python, (*BASH, _aliases(text) + text))


def _on_a_host(text: str) -> str:
    """Where one launcher runs on each host, as under srun or Kubeflow, the rank is the host's."""
    prefix = _aliases(text)
    return (': "${RANK:=$NODE_RANK}"; ' if "RANK" in scan(prefix + text).variables else "") + prefix


def _aliases(text: str) -> str:
    """Not exported, or libraries would believe that MPI or Slurm had started the rank."""
    used = [name for name in ALIASES if re.search(rf"(\$\{{?|\(\(.*\b){name}\b", text)]
    return "".join(f': "${{{name}:=${{{ALIASES[name]}-}}}}"; ' for name in used)
