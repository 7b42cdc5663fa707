"""A plan as shell text."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence

from launchlib.planning.process import Process

WAIT_FOR_ALL = 'failed=0; for pid in $pids; do wait "$pid" || failed=$?; done'


def for_host(processes: Sequence[Process]) -> str:
    """Subshells, so that pasting the text changes nothing in the shell that runs it."""
    typed = [process for process in processes if process.argv]
    if not typed:
        return f"# Nothing to type: mpirun on the first host logs in to {processes[0].address}."
    if len(typed) == 1 and not typed[0].service:
        return _block(typed[0])
    lines = ["pids=; services="]
    for process in typed:
        kind = "services" if process.service else "pids"
        lines.append(f'{_block(process)} & {kind}="${kind} $!"')
    return _subshell([*lines, WAIT_FOR_ALL, "kill $services 2>/dev/null", 'exit "$failed"'])


def setup(process: Process, change_folder: bool = True) -> list[str]:
    """The lines that give a shell the process's folder and variables."""
    lines = [f"cd {path(process.cwd)} || exit"] if change_folder else []
    if process.activate:
        lines.append(f"{{ {process.activate}\n}} || exit")
    if process.unset:
        patterns = "|".join(process.unset)
        lines.append(f"for name in $(compgen -e); do case $name in {patterns}) unset $name;; esac; done")
    lines += [
        f': "${{{name}:?is a secret; export it first}}"' for name in process.secrets if name.isidentifier()
    ]
    given = [*process.secrets, *process.env, *(name for own in process.rank_env for name in own)]
    if odd := [name for name in dict.fromkeys(given) if not name.isidentifier()]:
        lines.append(f"# A launch also sets these, which a shell cannot: {', '.join(odd)}")
    lines += [f"export {words}" for words in _wrapped(assignments(process.env))]
    for name, folders in process.prepend.items():
        lines.append(f'export {name}={":".join(map(path, folders.split(":")))}"${{{name}:+:${name}}}"')
    return lines


def assignments(variables: Mapping[str, str]) -> list[str]:
    return [f"{name}={shlex.quote(value)}" for name, value in variables.items() if name.isidentifier()]


def path(text: str) -> str:
    """Quoted, but for a leading ``~``, which the host expands."""
    if text == "~" or text.startswith("~/"):
        return '"$HOME"' + (shlex.quote(text[1:]) if text[1:] else "")
    return shlex.quote(text)


def rank_variables(process: Process) -> list[str]:
    """Lines that give each rank what ``Role.rank_env`` has for it."""
    cases = zip(process.ranks, process.rank_env, strict=False)
    return [
        f"[ $RANK = {rank} ] && export {' '.join(assignments(env))}"
        for rank, env in cases
        if assignments(env)
    ]


def _block(process: Process) -> str:
    lines = setup(process)
    if process.via != "direct" or process.shell:
        return _subshell([*lines, shlex.join(process.argv)])
    lines.append("pids=; trap 'kill $pids' TERM INT")
    for rank in process.ranks:
        words = [*assignments(process.variables_of(rank)), shlex.join(process.argv)]
        lines.append(f'{" ".join(words)} & pids="$pids $!"')
    return _subshell([*lines, WAIT_FOR_ALL, 'exit "$failed"'])


def _subshell(lines: Sequence[str]) -> str:
    # Only the first line of each is indented: the others may lie inside a quoted value.
    return "(\n" + "".join(f"  {line}\n" for line in lines) + ")"


def _wrapped(words: Sequence[str], width: int = 96) -> list[str]:
    lines: list[str] = []
    for word in words:
        if lines and len(lines[-1]) + len(word) < width:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines
