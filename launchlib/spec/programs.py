"""What a list of words runs: Python, another launcher, or one of the shell's everyday tools."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence
from typing import Literal

import attrs


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


BUILTINS = _names(
    """. : [ (( alias bg bind break builtin caller cd command compgen complete compopt continue declare dirs
    disown echo enable eval exec exit export false fc fg getopts hash help history jobs kill let local
    logout mapfile popd printf pushd pwd read readarray readonly return set shift shopt source suspend test
    times trap true type typeset ulimit umask unalias unset wait"""
)
DECLARATIONS = _names("declare export local readonly typeset")
#: Commands that only prepare the shell for what follows.
PREPARATION = DECLARATIONS | _names(". cd popd pushd set shopt source trap ulimit umask unset")
#: Commands after which ``python`` still means the same interpreter with the same packages.
HARMLESS = DECLARATIONS | _names(
    """: [ (( awk basename cat cd chmod cut date df dirname du echo egrep exit false find free grep head
    hostname id ls mkdir mktemp nproc nvidia-smi popd printenv printf pushd pwd rm rmdir sed seq set shopt
    sleep sort stat sync tail tee test touch tr trap true ts type ulimit umask uname uniq wait wc which
    whoami yes"""
)
_UTILITIES = HARMLESS | _names(
    """activate apt apt-get aws chown cp curl deactivate git gsutil gunzip gzip ln ml module mv pip pip3
    pyenv rsync scp spack tar unzip virtualenv wget workon xz zcat zip zstd"""
)
_ENVIRONMENT_MANAGERS = _names("conda hatch mamba micromamba pdm pipenv pixi poetry uv")
_WRAPPERS = _ENVIRONMENT_MANAGERS | _names(
    """apptainer chrt command compute-sanitizer env exec ionice ncu nice nohup nsys numactl rocprof rocprofv3
    setsid singularity stdbuf strace sudo taskset time timeout"""
)
_SETUP_MODULES = _names("ensurepip pip venv virtualenv")
_INTERPRETER = re.compile(r"((platform-)?[Pp]ython|pypy)([0-9][0-9.]*[dmtu]*)?(-dbg)?")
_OPTION_WITH_VALUE = re.compile(r"(-[^-cmWX]*)([cmWX])(.*)", re.DOTALL)


@attrs.frozen
class PythonCall:
    """A Python command line, taken apart. ``interpreter`` is ``None`` for ``train.py`` or ``-m x``."""

    interpreter: str | None
    options: tuple[str, ...]
    kind: Literal["script", "module", "code"]
    target: str
    args: tuple[str, ...]


def python_call(words: Sequence[str]) -> PythonCall | None:
    """``None`` unless the words run a script, a module or ``-c`` code."""
    if not words:
        return None
    interpreter, *rest = words
    if interpreter.endswith(".py"):
        return PythonCall(None, (), "script", interpreter, tuple(rest))
    if interpreter == "-m" and rest:
        return PythonCall(None, (), "module", rest[0], tuple(rest[1:]))
    if not _INTERPRETER.fullmatch(posixpath.basename(interpreter)):
        return None
    options: list[str] = []
    remaining = iter(rest)
    for word in remaining:
        if word == "--" or not word.startswith("-"):
            script = next(remaining, "-") if word == "--" else word
            if script == "-":
                return None
            return PythonCall(interpreter, tuple(options), "script", script, tuple(remaining))
        match = _OPTION_WITH_VALUE.fullmatch(word)
        flags, letter, attached = match.groups() if match else (word, "", "")
        if word == "--check-hash-based-pycs":
            options += [word, next(remaining, "")]
        elif word == "-" or word.startswith("--") or set(flags) & set("hV?"):
            return None  # standard input, help or the version
        elif letter in ("c", "m"):
            if (target := attached or next(remaining, None)) is None:
                return None
            options += [flags] if flags != "-" else []
            kind: Literal["code", "module"] = "code" if letter == "c" else "module"
            return PythonCall(interpreter, tuple(options), kind, target, tuple(remaining))
        else:
            options += [word, next(remaining, "")] if letter and not attached else [word]
    return None


def is_utility(words: Sequence[str]) -> bool:
    """Whether the words are housekeeping around a job, as opposed to a program that could be the job."""
    program = posixpath.basename(words[0])
    if program in _ENVIRONMENT_MANAGERS:
        return "run" not in words[1:]
    if program == "env":
        return all(word.startswith("-") or "=" in word for word in words[1:])
    if words[0] in BUILTINS or program in _UTILITIES or only_asks(words):
        return True
    call = wrapped_python_call(words)
    return call is not None and call.kind == "module" and call.target in _SETUP_MODULES


def only_asks(words: Sequence[str]) -> bool:
    return len(words) == 2 and words[1] in ("--version", "-V", "-VV", "--help")


def is_wrapper(words: Sequence[str]) -> bool:
    """Whether the first word is known to run the command that follows its options."""
    return posixpath.basename(words[0]) in _WRAPPERS and not is_utility(words)


def is_interpreter(word: str) -> bool:
    """A Python by its name, or a variable such as ``$PYTHON``."""
    is_variable = re.fullmatch(r"\$\{?\w*PY(THON\w*)?\b[^/]*", word)
    return bool(is_variable or _INTERPRETER.fullmatch(posixpath.basename(word)))


def wrapped_python_call(words: Sequence[str]) -> PythonCall | None:
    """The Python call in the words, even behind a wrapper such as ``numactl`` or an unknown ``$PYTHON``."""
    for index, word in enumerate(words):
        if index and "=" in word:
            continue
        if is_interpreter(word) or word.endswith(".py") or (word, index) == ("-m", 0):
            is_unknown = is_interpreter(word) and not _INTERPRETER.fullmatch(posixpath.basename(word))
            return python_call(["python" if is_unknown else word, *words[index + 1 :]])
    return None
