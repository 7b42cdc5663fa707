"""The ``SM_*`` variables and the flags that scripts written for the training toolkit expect."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Mapping
from typing import Any

from launchlib import EnvSpec, SpecError
from launchlib.parsing import SageMakerResources
from launchlib.sagemaker.container import Container, decoded

# fmt: off
# Hyperparameters that are neither the script's nor the framework's.
_RESERVED = {
    "sagemaker_program", "sagemaker_submit_directory", "sagemaker_enable_cloudwatch_metrics",
    "sagemaker_region", "sagemaker_container_log_level", "sagemaker_job_name", "sagemaker_s3_output",
    "default_user_module_name", "_tuning_objective_metric",
}
# The entries of SM_TRAINING_ENV that also are variables of their own.
_ALSO_ALONE = (
    "current_host", "current_instance_group", "current_instance_group_hosts", "current_instance_type",
    "distribution_instance_groups", "framework_module", "hosts", "input_config_dir", "input_data_config",
    "input_dir", "instance_groups", "instance_groups_dict", "is_hetero", "log_level", "model_dir",
    "module_dir", "module_name", "network_interface_name", "num_cpus", "num_gpus", "num_neurons",
    "output_data_dir", "output_dir", "output_intermediate_dir", "resource_config", "user_entry_point",
)
# fmt: on
_ONLY_GROUP = "homogeneousCluster"
_LONGEST_VARIABLE = 128 * 1024 - 2  # Linux starts no program with a longer name and value.


class Description:
    """``groups`` are the instance groups that train; ``None`` is all of them."""

    def __init__(
        self,
        container: Container,
        resources: SageMakerResources,
        hyperparameters: Mapping[str, Any],
        groups: tuple[str, ...] | None,
    ) -> None:
        self._container, self._resources, self._given = container, resources, hyperparameters
        self._config = container.resource_config() or {
            "hosts": list(resources.hosts),
            "current_host": resources.current_host,
            "current_instance_type": resources.current_instance_type,
            "network_interface_name": resources.network_interface_name,
        }
        self._groups = {g["instance_group_name"]: g for g in self._config.get("instance_groups") or ()}
        self._values = {name: decoded(value) for name, value in hyperparameters.items()}
        self.program = str(
            container.environ.get("SAGEMAKER_PROGRAM") or self._values.get("sagemaker_program") or ""
        )
        self.gpus = container.count_gpus()
        self.neurons = container.count_neurons(resources.current_instance_type)
        own_group = self._config.get("current_group_name", _ONLY_GROUP)
        self._job = self._describe_job(list((self._groups or [own_group]) if groups is None else groups))

    def flags(self) -> list[str]:
        """Numbers stay as they are written: a script may want 1e-4 or 1.10 as text."""
        words = []
        for name, value in sorted(self._job["hyperparameters"].items()):
            if isinstance(value, dict):
                text = ",".join(f"{key}={item}" for key, item in sorted(value.items()))
            else:
                text = self._given[name] if type(value) in (int, float) else "" if value is None else value
            words += [f"--{name}" if len(name) > 1 else f"-{name}", str(text)]
        return words

    def variables(self, host: str) -> dict[str, str]:
        """Of any host, since under mpirun the first one starts the ranks of all."""
        whole = {**self._job, **self._describe_host(host)}
        channels, hyperparameters = whole["channel_input_dirs"], whole["hyperparameters"]
        entries = {
            **{name: whole[name] for name in _ALSO_ALONE},
            **({"topology": whole["topology"]} if whole["topology"] else {}),
            **{f"channel_{name.replace('-', '_')}": path for name, path in channels.items()},  # For shells.
            **{f"channel_{name}": path for name, path in channels.items()},
            **{f"hp_{name}": value for name, value in hyperparameters.items()},
            "channels": sorted(channels),
            "hps": hyperparameters,
            "framework_params": whole["additional_framework_parameters"],
            "user_args": self.flags(),
            "training_env": whole,
        }
        region = self._values.get("sagemaker_region") or self._container.environ.get("AWS_DEFAULT_REGION")
        named = {
            **{f"SM_{name.upper()}": value for name, value in entries.items()},
            "CURRENT_HOST": host,
            "SAGEMAKER_JOB_NAME": self._values.get("sagemaker_job_name"),
            "SAGEMAKER_REGION": region,
        }
        return _receivable({name: _text(value) for name, value in named.items()})

    def _describe_job(self, training: list[str]) -> dict[str, Any]:
        container, config, values = self._container, self._config, self._values
        base, channels = container.base, container.channels()
        hosts = config.get("hosts") or list(self._resources.hosts)
        members = [
            host for name, group in self._groups.items() if name in training for host in group["hosts"]
        ]
        free = {name: value for name, value in values.items() if name not in _RESERVED}
        framework = {name: value for name, value in free.items() if name.startswith("sagemaker_")}
        model_parallel = container.environ.get("SM_HP_MP_PARAMETERS")
        return {
            "additional_framework_parameters": framework,
            "channel_input_dirs": {name: str(base / "input/data" / name) for name in channels},
            "distribution_hosts": members if self._groups else hosts,
            "distribution_instance_groups": training,
            "framework_module": container.environ.get("SAGEMAKER_TRAINING_MODULE"),
            "hosts": hosts,
            "hyperparameters": {name: value for name, value in free.items() if name not in framework},
            "input_config_dir": str(base / "input/config"),
            "input_data_config": channels,
            "input_dir": str(base / "input"),
            "instance_groups": list(self._groups),
            "instance_groups_dict": self._groups,
            "is_hetero": len(self._groups) > 1,
            "is_modelparallel_enabled": model_parallel and model_parallel != "{}",
            "is_smddpmprun_installed": container.has_program("smddpmprun"),
            "is_smddprun_installed": container.has_program("smddprun"),
            "job_name": container.environ.get("TRAINING_JOB_NAME"),
            "log_level": values.get("sagemaker_container_log_level", 20),
            "master_hostname": (members or hosts)[0],
            "model_dir": str(base / "model"),
            "module_dir": str(values.get("sagemaker_submit_directory", base / "code")),
            "module_name": self.program.removesuffix(".py"),
            "network_interface_name": self._resources.network_interface_name,
            "num_cpus": os.cpu_count(),
            "num_gpus": self.gpus,
            "num_neurons": self.neurons,
            "output_data_dir": str(base / "output/data"),
            "output_dir": str(base / "output"),
            "output_intermediate_dir": str(base / "output/intermediate"),
            "topology": config.get("topology", []),
            "user_entry_point": self.program or None,
        }

    def _describe_host(self, host: str) -> dict[str, Any]:
        config = {**self._config, "current_host": host}
        for name, group in self._groups.items():
            if host in group["hosts"] and self._resources.current_host not in group["hosts"]:
                config.update(current_group_name=name, current_instance_type=group.get("instance_type"))
        own_group = config.get("current_group_name", _ONLY_GROUP)
        return {
            "current_host": host,
            "current_instance_group": own_group,
            "current_instance_group_hosts": self._groups.get(own_group, {}).get("hosts", []),
            "current_instance_type": config.get("current_instance_type") or "local",
            "is_master": host == self._job["master_hostname"],
            "resource_config": config,
        }


def _text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def _receivable(variables: Mapping[str, str]) -> dict[str, str]:
    """A hyperparameter may have any name and length. It is a flag all the same."""
    kept: dict[str, str] = {}
    for name, text in variables.items():
        with contextlib.suppress(SpecError, UnicodeError):
            if len(os.fsencode(name + text)) <= _LONGEST_VARIABLE:
                kept.update(EnvSpec({name: text}).vars)
    return kept
