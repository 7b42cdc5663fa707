"""What an estimator's ``distribution`` asks for, from the dict or from the hyperparameters made of it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from launchlib import Mpirun, SpecError, Torchrun

TORCHRUN = "torch_distributed"
_TWINS = ("pytorchddp", "smdistributed.dataparallel")
_SWITCHES = {
    TORCHRUN: "sagemaker_torch_distributed_enabled",
    "pytorchddp": "sagemaker_pytorch_ddp_enabled",
    "smdistributed.dataparallel": "sagemaker_distributed_dataparallel_enabled",
    "mpi": "sagemaker_mpi_enabled",
    "parameter_server": "sagemaker_parameter_server_enabled",
    "pytorchxla": "sagemaker_pytorch_xla_multi_worker_enabled",
}
_OPTIONS = "custom_mpi_options"
_GROUPS = "instance_groups"


@attrs.frozen
class Distribution:
    """``nccl_debug`` is the toolkit's own mpirun option.

    ``groups`` are the instance groups named to train; ``None`` if a distribution is on and names none.
    """

    via: Torchrun | Mpirun
    wants_smddp: bool
    groups: tuple[str, ...] | None
    nccl_debug: str

    @classmethod
    def from_dict(cls, given: Mapping[str, Any] | str) -> Distribution:
        """A bare name stands for ``{name: {"enabled": True}}``."""
        if isinstance(given, str):
            given = {_TWINS[1] if given == "smdistributed" else given: {"enabled": True}}
        if not isinstance(given, Mapping):
            raise SpecError(f"distribution must be a dict or a name, not {type(given).__name__}")
        sections = {name: section for name, section in given.items() if name != _GROUPS}
        if isinstance(family := sections.get("smdistributed"), Mapping):
            del sections["smdistributed"]
            sections.update({f"smdistributed.{name}": section for name, section in family.items()})
        if all(name in sections for name in _TWINS):
            raise SpecError(f"{' and '.join(_TWINS)} are two names for one launch; name only one of them")
        enabled = {name: section for name, section in sections.items() if _is_enabled(name, section)}
        mpi = next((enabled[name] for name in _TWINS if name in enabled), None)
        groups = _group_names(given.get(_GROUPS) or ()) or (None if enabled else ())
        # Both together are how an estimator asks for SMDDP under torchrun.
        if mpi is None or TORCHRUN in enabled:
            return cls(Torchrun(), mpi is not None, groups, "WARN")
        level, options = _take_debug_level(Mpirun(mpi.get(_OPTIONS) or ()).options)
        return cls(Mpirun(options), True, groups, level)

    @classmethod
    def from_hyperparameters(cls, values: Mapping[str, Any]) -> Distribution:
        given: dict[str, Any] = {_GROUPS: values.get("sagemaker_distribution_instance_groups")}
        for name, switch in _SWITCHES.items():
            word = str(values.get(switch, False)).lower()
            if word not in ("true", "false"):
                raise SpecError(f"the hyperparameter {switch} must be true or false, not {values[switch]!r}")
            if word == "true":
                given[name] = {"enabled": True}
        for name in given.keys() & _TWINS:
            given[name][_OPTIONS] = values.get(f"sagemaker_distributed_dataparallel_{_OPTIONS}")
        return cls.from_dict(given)


def _is_enabled(name: str, section: object) -> bool:
    if not (isinstance(section, Mapping) and isinstance(section.get("enabled"), bool)):
        raise SpecError(f"the distribution {name} must look like {{'enabled': True}}, not {section!r}")
    if not section["enabled"]:
        return False
    if name not in (TORCHRUN, *_TWINS):
        raise SpecError(f"launchlib has no distribution {name}; use {TORCHRUN}, {' or '.join(_TWINS)}")
    if unknown := section.keys() - {"enabled", *([_OPTIONS] if name in _TWINS else [])}:
        raise SpecError(f"the distribution {name} has no setting {min(map(str, unknown))}; leave it out")
    return True


def _group_names(groups: Any) -> tuple[str, ...]:
    """An estimator's dict holds InstanceGroup objects, and its hyperparameters hold their names."""
    listed = groups if isinstance(groups, list | tuple) else [groups]
    names: tuple[Any, ...] = tuple(getattr(group, "instance_group_name", group) for group in listed)
    if not all(isinstance(name, str) for name in names):
        raise SpecError(f"{_GROUPS} must be a list of instance groups or of their names, not {groups!r}")
    return names


def _take_debug_level(options: tuple[str, ...]) -> tuple[str, list[str]]:
    level, kept, words = "INFO", [], iter(options)
    for word in words:
        flag, _, value = word.partition("=")
        if flag != "--NCCL_DEBUG":
            kept.append(word)
        elif not (level := value or next(words, "")):
            raise SpecError(f"--NCCL_DEBUG in {_OPTIONS} needs a level, such as WARN")
    return level, kept
