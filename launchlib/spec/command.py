"""The user's command: a list of words, or shell text with one training command in it."""

from __future__ import annotations

import itertools
import os
import posixpath
import re
from collections.abc import Iterable, Sequence

import attrs

from launchlib.errors import SpecError
from launchlib.spec.env import EnvSpec, to_variables
from launchlib.spec.launchers import launcher_in
from launchlib.spec.mapping import FrozenMap, names_only
from launchlib.spec.programs import (
    BUILTINS,
    HARMLESS,
    PREPARATION,
    PythonCall,
    is_utility,
    python_call,
    wrapped_python_call,
)
from launchlib.spec.shell import ASSIGNMENT, Token, scan
from launchlib.spec.state import restorable
from launchlib.spec.statements import KEYWORDS, Statement, lasting_assignments, statements
from launchlib.spec.text import require_passable

__all__ = [
    "Argv",
    "Command",
    "PythonCall",
    "ShellText",
    "Training",
    "locate_training",
    "parse_command",
    "python_call",
]

Command = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

#: What other launchers call torchrun's variables. Shell text may use either name under any engine.
ALIASES = {
    **dict.fromkeys(("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID"), "RANK"),
    **dict.fromkeys(("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"), "LOCAL_RANK"),
    **dict.fromkeys(("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_NTASKS"), "WORLD_SIZE"),
    **dict.fromkeys(("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"), "LOCAL_WORLD_SIZE"),
    "SLURM_NODEID": "NODE_RANK",
    "SLURM_NNODES": "GROUP_WORLD_SIZE",
}
_OF_A_RANK = {
    "RANK",
    "LOCAL_RANK",
    *(name for name, ours in ALIASES.items() if ours in ("RANK", "LOCAL_RANK")),
}

_INTERPRETER_VARIABLES = frozenset({"PATH", "PYTHONPATH", "PYTHONHOME"})
_EMPTY = "the command is empty; pass one such as 'python train.py'"
_USE_A_SCRIPT = "put the text in a script and pass 'bash script.sh', which then runs once per rank"


def _to_words(given: Iterable[str | os.PathLike[str]]) -> tuple[str, ...]:
    if isinstance(given, str):
        raise SpecError("Argv takes a list of words; pass text to parse_command")
    words = tuple(os.fspath(word) if isinstance(word, os.PathLike) else word for word in given)
    for number, word in enumerate(words, 1):
        if not isinstance(word, str):
            raise SpecError(f"word {number} of the command is {type(word).__name__}; pass text or a path")
        require_passable("the command", word)
    if not words or not words[0].strip():
        raise SpecError(_EMPTY)
    return words


@restorable
@attrs.frozen
class Argv:
    """A command that needs no shell. A leading ``~`` in ``cwd`` means a home directory on the host."""

    words: tuple[str, ...] = attrs.field(converter=_to_words)
    cwd: str | None = None
    env: FrozenMap = attrs.field(default=None, converter=to_variables, repr=names_only)


@restorable
@attrs.frozen
class Training:
    """Where the training command is in shell text. ``text[start:end]`` is its first word.

    ``words`` are dequoted, with expansions as written. ``assigned`` are the variables that the text sets
    before it. ``after_setup`` says that what comes before may have changed which interpreter is meant.
    ``per_rank`` spans the whole statement, if each rank has to expand it for itself.
    """

    start: int
    end: int
    words: tuple[str, ...]
    assigned: tuple[str, ...]
    after_setup: bool
    starts_launcher: bool = False
    per_rank: tuple[int, int] | None = None


@restorable
@attrs.frozen
class ShellText:
    """A command for bash. Without a single training command, ``problem`` says why and what to do.

    ``per_rank`` says that each rank runs the whole text, for its ``$RANK`` or the like. ``env`` holds the
    secrets that were spelled out in the text, which now only refers to them.
    """

    text: str
    training: Training | None
    problem: str | None
    per_rank: bool
    calls_python: bool
    env: FrozenMap = attrs.field(default=None, converter=to_variables, repr=names_only)


def parse_command(command: Command, training: int | None = None) -> Argv | ShellText:
    """``training`` is the index of the statement that a launcher has been taken out of, if there is one."""
    if isinstance(command, os.PathLike):
        command = [command]
    if not isinstance(command, str):
        if isinstance(command, bytes) or not isinstance(command, Sequence):
            hint = "; run a function with call()" if callable(command) else ""
            raise SpecError(f"a command is text or a list of words, not {type(command).__name__}{hint}")
        return Argv(command)
    require_passable("the command", command)
    tokens, variables = scan(command)
    found = statements(tokens)
    if not command.strip() or all(token.kind == "operator" for token in tokens):
        raise SpecError(_EMPTY)
    if plain := _without_shell(tokens):
        return plain
    text, secrets = _without_secrets(command, found)
    if secrets:
        return attrs.evolve(parse_command(text, training), env=secrets)
    per_rank = not variables.isdisjoint(_OF_A_RANK)
    calls_python = any(wrapped_python_call(one.argv) and not is_utility(one.argv) for one in found)
    try:
        chosen = _choose(found if training is None else found[training : training + 1])
        located = _training(found, chosen)
    except SpecError as problem:
        return ShellText(command, None, str(problem), per_rank, calls_python)
    end = next((t for t in tokens if t.kind == "operator" and t.start > chosen.start), None)
    start, stop = chosen.start, end.start if end else len(command)
    redirects = [token for token in tokens if token.kind == "redirect" and start < token.start < stop]
    is_eval = chosen.argv[0] == "eval"  # Only a shell can run it, so each rank gets one.
    if (per_rank or is_eval) and not any("<<" in token.text for token in redirects):
        last = chosen.words[-1].end
        is_shared = any(t.start >= last for t in redirects) and not _uses_a_rank(command[last:stop])
        stop = last if is_shared else stop  # Ranks that each opened `> log` would overwrite one another.
        is_rest_alike = not _uses_a_rank(f"{command[:start]}:{command[stop:]}")
        # What stood around a launcher was written to run once on each host.
        if training is not None or (is_rest_alike and (is_eval or _has_other_work(found, chosen))):
            is_own = is_eval or _uses_a_rank(command[start:stop])
            located = attrs.evolve(located, per_rank=(start, stop) if is_own else None)
            per_rank = len(found) == 1 and not is_shared
    return ShellText(command, located, None, per_rank, calls_python)


def _uses_a_rank(text: str) -> bool:
    return not scan(text).variables.isdisjoint(_OF_A_RANK)


def _has_other_work(found: list[Statement], chosen: Statement) -> bool:
    """Whether anything around a Python command would be the worse for running once per rank."""
    idle = PREPARATION | {":", "echo", "exit", "true"}
    others = (one for one in found if one is not chosen and one.words and not one.downstream)
    return bool(wrapped_python_call(chosen.argv)) and any(one.argv[0] not in idle for one in others)


def _without_secrets(text: str, found: list[Statement]) -> tuple[str, dict[str, str]]:
    """Shell text shows in plans, records and ``ps``, so the value in ``HF_TOKEN=...`` moves to a variable."""
    secrets: dict[str, str] = {}
    setters = {word for one in found for word in (*one.assignments, *lasting_assignments(one))}
    for word in sorted(setters, key=lambda word: -word.start):
        name, _, value = word.text.partition("=")
        # An assignment takes * and ? as they are.
        is_plain = word.is_literal or not re.search(r"[$`~(]", text[word.start : word.end])
        if value and is_plain and name.isidentifier() and EnvSpec().is_secret(name):
            carrier = f"LAUNCHLIB_SECRET_{name}"
            while secrets.setdefault(carrier, value) != value:
                carrier += "_"
            text = f'{text[: word.start]}{name}="${carrier}"{text[word.end :]}'
    return text, secrets


def locate_training(text: str) -> Training:
    """The one command in the text that a launcher should wrap."""
    require_passable("the command", text)
    found = statements(scan(text).tokens)
    return _training(found, _choose(found))


def _without_shell(tokens: list[Token]) -> Argv | None:
    """``[cd DIR &&] [NAME=value ...] word ...``, where the shell would only remove quotes."""
    tokens = _trimmed(tokens)
    cwd = None
    if len(tokens) > 3 and tokens[0].shape == "cd" and (tokens[2].kind, tokens[2].text) == ("operator", "&&"):
        if (cwd := _directory(tokens[1])) is None:
            return None
        tokens = _trimmed(tokens[3:])
    if not all(token.is_literal for token in tokens):
        return None
    env: dict[str, str] = {}
    for index, token in enumerate(tokens):
        if not (assignment := ASSIGNMENT.match(token.shape)):
            if token.text in BUILTINS or token.text in KEYWORDS:
                return None
            return Argv([word.text for word in tokens[index:]], cwd, env)
        if assignment[2] or assignment[3]:
            return None
        env[assignment[1]] = token.text[assignment.end() :]
    return None


def _trimmed(tokens: list[Token]) -> list[Token]:
    kept = [index for index, token in enumerate(tokens) if (token.kind, token.text) != ("operator", "\n")]
    return tokens[kept[0] : kept[-1] + 1] if kept else []


def _directory(word: Token) -> str | None:
    if word.is_literal and word.text and not word.text.startswith("-"):
        # A quoted ~ is an ordinary name, and must not be taken for the home directory later.
        return f"./{word.text}" if word.text.startswith("~") else word.text
    return word.text if not word.expands and re.match(r"~(/|$)", word.shape) else None


def _training(found: list[Statement], chosen: Statement) -> Training:
    if chosen.repeated:
        raise SpecError(
            f"{_label(chosen)} is in a loop or a function, so it may run several times; "
            f"write the loop in Python around run(), or {_USE_A_SCRIPT}"
        )
    if chosen.background:
        raise SpecError(
            f"{_label(chosen)} is followed by &, so the job would end while it runs; "
            "leave out the &, and use start() to go on without waiting"
        )
    before = found[: found.index(chosen)]
    setters = [word for statement in before for word in lasting_assignments(statement)] + chosen.assignments
    names = (re.match(r"[A-Za-z_]\w*", word.text) for word in setters)
    assigned = tuple(dict.fromkeys(name[0] for name in names if name))
    after_setup = not _INTERPRETER_VARIABLES.isdisjoint(assigned) or any(
        statement.words and statement.argv[0] not in HARMLESS for statement in before
    )
    first = chosen.words[0]
    return Training(first.start, first.end, chosen.argv, assigned, after_setup, chosen in _launches(found))


def _choose(found: list[Statement]) -> Statement:
    commands = [statement for statement in found if statement.words]
    if not commands:
        raise SpecError("the text runs no program; add one, such as 'python train.py'")
    candidates = _launches(found) or _candidates(commands)
    if len(candidates) > 1:
        raise SpecError(
            f"cannot tell which is the training command: {' or '.join(map(_label, candidates))}; "
            f"launch them one by one, move set-up steps to EnvSpec(activate=...), or {_USE_A_SCRIPT}"
        )
    return candidates[0]


def _launches(found: list[Statement]) -> list[Statement]:
    """Those that name a launcher, or else ``$CMD`` and ``eval $CMD`` after ``CMD="torchrun ..."``."""
    if launches := [one for one in found if one.words and launcher_in(one.argv)]:
        return launches
    holders: set[str] = set()
    for statement in found:
        called = statement.argv[1:] if statement.argv[:1] == ("eval",) else statement.argv
        if _starts_launcher(" ".join(called), holders):
            launches.append(statement)
        for word in lasting_assignments(statement):
            name, _, value = word.text.partition("=")
            if _starts_launcher(value.lstrip("("), holders):
                holders.add(name.rstrip("+"))
    return launches


def _starts_launcher(text: str, holders: set[str]) -> bool:
    words = list(itertools.dropwhile(ASSIGNMENT.match, text.split()))
    variable = re.match(r"\$\{?(\w+)", "".join(words[:1]))
    return bool(words and (launcher_in(words) or (variable and variable[1] in holders)))


def _candidates(commands: list[Statement]) -> list[Statement]:
    """The commands of the likeliest kind that the text has."""
    scripts: list[Statement] = []
    snippets: list[Statement] = []
    others: list[Statement] = []
    for command in commands:
        if not is_utility(command.argv):
            call = wrapped_python_call(command.argv)
            (others if call is None else snippets if call.kind == "code" else scripts).append(command)
    if leading := _leading(scripts):
        return leading
    if _leading(snippets):
        # `python -c` is as often a check beside the job as it is the job, so it beats nothing.
        return sorted(_leading(snippets + others) + scripts, key=commands.index)
    return (
        scripts
        or _leading(others)
        or snippets
        or others
        or [command for command in _leading(commands) if command.argv[0] not in PREPARATION]
        or commands
    )


def _leading(commands: list[Statement]) -> list[Statement]:
    return [command for command in commands if not command.downstream]


def _label(statement: Statement) -> str:
    """Names a command without its arguments, which may be secret."""
    program = posixpath.basename(statement.argv[0])
    call = wrapped_python_call(statement.argv)
    if call is None or call.target == statement.argv[0] or program == "-m":
        return repr(program)
    detail = {"script": call.target, "module": f"-m {call.target}", "code": "-c ..."}[call.kind]
    return repr(f"{program} {detail}")
