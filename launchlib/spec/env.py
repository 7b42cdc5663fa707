"""The environment that a job's processes get."""

from __future__ import annotations

import io
import os
import re
import shlex
import warnings
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import attrs

from launchlib.agent.place import OUTSIDE, PLACE, PROJECT_HOOKS
from launchlib.errors import SpecError
from launchlib.spec.kept import to_kept
from launchlib.spec.mapping import FrozenMap
from launchlib.spec.state import restorable
from launchlib.spec.text import require_passable
from launchlib.spec.textfile import read_text

PathText = str | os.PathLike[str]
Value = PathText | int | float

# fmt: off
#: Patterns of the variables that place a process in some other job.
IDENTITY: tuple[str, ...] = (
    *PLACE, "ROLE_RANK", "ROLE_NAME", "ROLE_WORLD_SIZE",
    "PET_*", "TORCHELASTIC_*",
    "OMPI_*", "PMI_*", "PMIX_*", "PRTE_*", "HYDRA_*", "MPI_LOCAL*", "MV2_COMM_*",
    "LAUNCHLIB_JOB_ID", "LAUNCHLIB_ATTEMPT", "LAUNCHLIB_BACKEND", "LAUNCHLIB_GROUP_TIMEOUT",
    OUTSIDE, PROJECT_HOOKS,
    "SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_GTIDS", "SLURM_TASK_PID",
    "SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE", "SLURM_TASKS_PER_NODE",
    "SLURM_STEP*", "SLURM_SRUN_COMM_*", "SLURM_LAUNCH_NODE_IPADDR", "SLURM_CPU_BIND*", "SLURM_PTY_*",
    "SLURM_PMI*",
)

#: Names that ``IDENTITY`` matches, but that users set and launchers do not. ``forward`` passes these on.
TUNING: tuple[str, ...] = (
    *(
        f"OMPI_MCA_{framework}{rest}"
        for framework in (
            "accelerator", "btl", "coll", "fbtl", "fcoll", "fs", "io", "memory", "mpi", "mpool", "mtl",
            "opal", "osc", "pml", "rcache", "sharedfp", "smsc",
        )
        for rest in ("", "_*")
    ),
    "OMPI_ALLOW_RUN_AS_ROOT*", "OMPI_CC", "OMPI_CXX", "OMPI_FC", "PMIX_MCA_gds", "PMIX_MCA_psec",
    # These belong to Hydra the configuration library, not to Hydra the MPICH launcher.
    "HYDRA_FULL_ERROR", "HYDRA_MAIN_MODULE",
)
# fmt: on

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_GIVEN_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")  # No shell can set all of these, but platforms do.
_PATTERN = re.compile(r"[A-Za-z0-9_*?\[\]!-]+")
_LOOKS_SECRET = re.compile(
    r"SECRET|PASSWORD|PASSWD|PASSPHRASE|(^|_)(TOKEN|APIKEY|CREDENTIALS?)$|_(KEY|KEY_ID|PASS|PAT|AUTH)$",
    re.IGNORECASE,
)
_SOURCE_IT = (
    "Write the value out, or have each host read the file with activate='set -a; source FILE'; "
    "single quotes keep the text as it is"
)
_NOT_FOR_UV = (
    *("--no-editable", "--no-editable-package", "--active", "--script", "--project", "--directory"),
    *("--dry-run", "--check", "--locked"),
)
_SHORTEST_SECRET = 4  # Masking a shorter one would garble the text around it, and hide nothing.


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def is_identity(name: str) -> bool:
    """Whether the variable would tell a process that it belongs to another job."""
    return matches(name, IDENTITY) and not matches(name, TUNING)


def star_out(secrets: Iterable[str], text: str) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***").replace(repr(secret)[1:-1], "***")
    return text


def to_variables(given: Mapping[str, Value] | None) -> FrozenMap:
    """Checks names and turns values into text. No error shows a value."""
    if given is None:
        return _NO_VARIABLES
    return FrozenMap((name, _value(name, value)) for name, value in _named_items(given, _GIVEN_NAME))


_NO_VARIABLES = FrozenMap()


def _named_items(given: object, names: re.Pattern[str] = _NAME) -> Iterable[tuple[str, Any]]:
    if not isinstance(given, Mapping):
        raise SpecError(f"variables must be a mapping such as {{'NAME': 'text'}}, not {type(given).__name__}")
    for name in given:
        if not (isinstance(name, str) and names.fullmatch(name)):
            raise SpecError(
                f"{_without_value(name)} is not a variable name; "
                "use letters, digits and _, and do not start with a digit"
            )
    return given.items()


def _without_value(name: object) -> str:
    head, equals, _ = str(name).partition("=")
    return repr(head + "=..." if equals else name)


def _value(name: str, value: object) -> str:
    if value is None:
        raise SpecError(f"the value of {name} is None; pass '' for an empty value, or use unset=[{name!r}]")
    if isinstance(value, bool):
        raise SpecError(f"the value of {name} is a bool; pass the text that the program expects, such as '1'")
    if isinstance(value, int | float):
        return str(value)
    return _text(f"the value of {name}", value)


def _text(what: str, value: object) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        raise SpecError(f"{what} must be text or a path, not {type(value).__name__}")
    require_passable(what, text)
    return text


def _optional_text(field: str, value: object) -> str | None:
    if value is None:
        return None
    text = _text(field, value)
    if not text.strip():
        raise SpecError(f"{field} is empty; pass None for the default")
    return text


def _patterns(field: str, given: str | Iterable[str]) -> tuple[str, ...]:
    if isinstance(given, Mapping) or not isinstance(given, Iterable):
        raise SpecError(f"{field} takes names or patterns such as ['WANDB_*'], not {type(given).__name__}")
    patterns = [given] if isinstance(given, str) else list(given)
    for pattern in patterns:
        if not (isinstance(pattern, str) and _PATTERN.fullmatch(pattern)):
            raise SpecError(
                f"{_without_value(pattern)} in {field} is not a variable name or a pattern; "
                "give a list such as ['HF_HOME', 'WANDB_*'], and put values in vars"
            )
    return tuple(dict.fromkeys(sorted(patterns) if isinstance(given, set | frozenset) else patterns))


def _search_path(name: str, given: object) -> str:
    entries = given if isinstance(given, list | tuple) else [given]
    path = ":".join(_text(f"prepend[{name!r}]", entry) for entry in entries)
    if "" in path.split(":"):
        raise SpecError(f"prepend[{name!r}] has an empty entry; write '.' if you mean the working directory")
    if found := re.search(rf"\$\{{?(HOME|{name})\b", path):
        raise SpecError(
            f"nothing expands ${found[1]} in prepend[{name!r}]; give only the new folders, with ~ for home"
        )
    return path


def _words(field: str, given: object, example: str) -> tuple[str, ...]:
    if not isinstance(given, str | list | tuple):
        raise SpecError(f"{field} takes {example}, not {type(given).__name__}")
    try:
        words = shlex.split(_text(field, given)) if isinstance(given, str) else given
    except ValueError as error:
        raise SpecError(f"cannot read {field}={given!r}: {error}") from None
    return tuple(_text(f"a word of {field}", word) for word in words)


def _uv_options(given: object) -> bool | tuple[str, ...]:
    if isinstance(given, bool):
        return given
    example = "True, or options of `uv sync` such as '--extra cu128'"
    words = _words("uv", given, example)
    if not words or not words[0].startswith("-"):
        raise SpecError(f"uv takes {example}, not {given!r}")
    for word in words:
        if word.partition("=")[0] in _NOT_FOR_UV:
            raise SpecError(
                f"uv cannot take {word}: launchlib builds the sync folder's project in its own way"
            )
    return words


def _container(given: object) -> str | None:
    """Shell text, to which the program that is to run inside gets appended."""
    if given is None:
        return None
    example = "the words that enter it, such as 'apptainer exec --nv image.sif'"
    text = given.strip() if isinstance(given, str) else shlex.join(_words("container", given, example))
    words = _words("container", text, example)
    if not words or (len(words) == 1 and re.search(r"\.(sif|sqsh|simg)$|:", words[0])):
        raise SpecError(f"container takes {example}, not {given!r}")
    if text.endswith((";", "&", "|")) or re.search(r"(^|\s)#[^\n'\"]*$", text):
        raise SpecError(f"container must end where the command that runs inside would begin; got {given!r}")
    return text


@restorable
@attrs.frozen(init=False, repr=False)
class EnvSpec:
    """The variables, working folder and Python of a job's ranks. ``a | b`` merges two, and ``b`` wins.

    Args:
        vars: Variables to set. No shell expands their values.
        forward: Names, or patterns such as ``"WANDB_*"``, to copy from this process.
        secrets: As ``forward``, and the values stay out of plans, records and messages.
        unset: Names or patterns to remove.
        prepend: Folders to put in front of a host's own path variables, as in ``{"PATH": "~/bin"}``.
        cwd: The working folder on the hosts. None means this process's, or the home where that is missing.
        python: The interpreter on the hosts. None means this one's path, or else ``python3``.
        activate: bash text that runs first, such as ``"conda activate train"``.
        sync: A local folder to copy to each host, less what ``.gitignore`` lists. The job runs in the copy.
        keep: Paths in that copy, such as ``"checkpoints"``, that each host carries over to the next job.
        uv: Build the locked environment of the ``sync`` folder's uv project on the hosts, and run in it.
            True, or options of ``uv sync`` such as ``"--extra cu128"``. ``python`` may then be a version.
        container: bash text, or a list of words, that enters a container on each host, such as
            ``"apptainer exec --nv image.sif"``. All other paths are then inside it.

    Example:
        >>> EnvSpec({"SEED": 1}, sync=".") | {"SEED": 2}
        EnvSpec(vars={'SEED': '2'}, sync='.')
    """

    vars: FrozenMap
    forward: tuple[str, ...]
    secrets: tuple[str, ...]
    unset: tuple[str, ...]
    prepend: FrozenMap
    cwd: str | None
    python: str | None
    activate: str | None
    sync: str | None
    keep: tuple[str, ...]
    uv: bool | tuple[str, ...]
    container: str | None

    def __init__(
        self,
        vars: Mapping[str, Value] | None = None,
        *,
        forward: str | Iterable[str] = (),
        secrets: str | Iterable[str] = (),
        unset: str | Iterable[str] = (),
        prepend: Mapping[str, PathText | Iterable[PathText]] | None = None,
        cwd: PathText | None = None,
        python: PathText | None = None,
        activate: str | None = None,
        sync: PathText | None = None,
        keep: PathText | Iterable[PathText] = (),
        uv: bool | str | Iterable[str] = False,
        container: str | Iterable[PathText] | None = None,
    ) -> None:
        paths = _named_items({} if prepend is None else prepend)
        self.__attrs_init__(
            to_variables(vars),
            _patterns("forward", forward),
            _patterns("secrets", secrets),
            _patterns("unset", unset),
            FrozenMap((name, _search_path(name, path)) for name, path in paths),
            _optional_text("cwd", cwd),
            _optional_text("python", python),
            _optional_text("activate", activate),
            _optional_text("sync", sync),
            to_kept(keep),
            _uv_options(uv),
            _container(container),
        )

    @classmethod
    def _of(cls, env: EnvSpec | Mapping[str, Value] | None) -> EnvSpec:
        return env if isinstance(env, EnvSpec) else cls(env)

    @classmethod
    def from_file(cls, path: PathText, **other_fields: Any) -> EnvSpec:
        """Return an EnvSpec with the variables of the dotenv file at ``path``, in which nothing is expanded.

        ``other_fields`` are EnvSpec's arguments, and their ``vars`` win over the file. Raises SpecError for a
        line that only a shell could read rightly.
        """
        overrides = to_variables(other_fields.pop("vars", None))
        return cls(_read_dotenv(path) | overrides, **other_fields)

    def is_secret(self, name: str) -> bool:
        """Whether the variable ``name`` is hidden: it is in ``secrets``, or it looks like a secret."""
        return matches(name, self.secrets) or _LOOKS_SECRET.search(name) is not None

    def _resolve(self, environ: Mapping[str, str]) -> dict[str, str]:
        """The variables to send, given the caller's: forwarded ones and secrets, then ``vars``."""
        wanted = self.forward + self.secrets
        forwarded = {
            name: value
            for name, value in environ.items()
            if matches(name, wanted)
            and _NAME.fullmatch(name)
            and not is_identity(name)
            and not matches(name, self.unset)
        }
        return {**forwarded, **self.vars}

    def __or__(self, other: EnvSpec | Mapping[str, Value]) -> EnvSpec:
        """Both together; where they disagree, ``other`` wins."""
        if not isinstance(other, EnvSpec | Mapping):
            return NotImplemented
        other = EnvSpec._of(other)
        prepend = {name: path for name, path in self.prepend.items() if not matches(name, other.unset)}
        for name, path in other.prepend.items():
            entries = f"{path}:{prepend.get(name, path)}".split(":")
            prepend[name] = ":".join(dict.fromkeys(entries))
        kept = {name: value for name, value in self.vars.items() if not matches(name, other.unset)}
        asked_for = other.forward + other.secrets
        return EnvSpec(
            {**kept, **other.vars},
            forward=self.forward + other.forward,
            secrets=self.secrets + other.secrets,
            unset=(*(pattern for pattern in self.unset if pattern not in asked_for), *other.unset),
            prepend=prepend,
            cwd=other.cwd or self.cwd,
            python=other.python or self.python,
            activate=other.activate or self.activate,
            sync=other.sync or self.sync,
            keep=self.keep + other.keep,
            uv=other.uv or self.uv,
            container=other.container or self.container,
        )

    def __ror__(self, other: Mapping[str, Value]) -> EnvSpec:
        return EnvSpec(other) | self if isinstance(other, Mapping) else NotImplemented

    def __repr__(self) -> str:
        fields = {name: value for name, value in attrs.asdict(self, recurse=False).items() if value}
        for field in fields.keys() & {"vars", "prepend"}:
            fields[field] = {k: "***" if self.is_secret(k) else v for k, v in fields[field].items()}
        return f"EnvSpec({', '.join(f'{name}={value!r}' for name, value in fields.items())})"


def _read_dotenv(path: PathText) -> FrozenMap:
    from dotenv.parser import parse_stream

    variables = {}
    for binding in parse_stream(io.StringIO(read_text(path, "env file"))):
        if binding.key is None and not binding.error:
            continue
        name, value, source = binding.key, binding.value, binding.original.string
        line = binding.original.line + source[: len(source) - len(source.lstrip())].count("\n")
        place = f"{os.fspath(path)}, line {line}"
        if name is None or value is None or not _NAME.fullmatch(name):
            # Not even the name is shown: on a broken line it may be a piece of a secret.
            raise SpecError(
                f"{place}: expected NAME=value, with a name of letters, digits and _; "
                "close every quote, and quote a value that spans lines"
            )
        if why := _meant_for_a_shell(name, value, source.strip()):
            raise SpecError(f"{place}: {why}")
        if _quote_of(source) != "'" and (found := re.search(r"\$\{?(HOME|USER|PWD)\b", value)):
            text = f"{place}: nothing expands ${found[1]} in {name}. {_SOURCE_IT}"
            warnings.warn(text, RuntimeWarning, stacklevel=3)
        variables[name] = value
    return FrozenMap(variables)


def _quote_of(source: str) -> str:
    return source.partition("=")[2].lstrip()[:1]


def _meant_for_a_shell(name: str, value: str, source: str) -> str | None:
    """Lines that a shell would read one way and dotenv, in silence, another."""
    quote, is_export = _quote_of(source), source.split()[0] == "export"
    if quote != "'" and re.search(rf"\$\{{?{name}\b", value):
        return (
            f"nothing expands ${name} here. Use prepend to extend a host's {name}, or activate to source "
            "the file; single quotes keep the text as it is"
        )
    if is_export and quote != "'":
        is_home = quote != '"' and re.match(r"~(/|$)", value)
        if is_home or re.search(r"\$[A-Za-z_{(]|`", value):
            return f"the value of {name} needs a shell, and nothing expands it here. {_SOURCE_IT}"
    if is_export and quote not in "'\"" and re.search(r"\s[A-Za-z_]\w*=", value):
        return "export one variable on each line, or quote the value"
    return None
