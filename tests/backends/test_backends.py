"""The registry, plugins, and what a host must have."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from launchlib import Backend, EnvSpec, HostError, Launcher, SpecError, backends


@pytest.fixture(scope="module")
def plugin_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(Path(__file__).with_name("plugin"), folder / "source")
    options = ["--quiet", "--no-index", "--no-build-isolation", "--no-deps", "--target", folder / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    return folder / "site"


def direct(hosts="localhost", **options):
    return Launcher(hosts, via="direct", echo=False, **options)


def test_an_installed_plugin_is_found_and_prepares_each_rank(plugin_folder, monkeypatch):
    monkeypatch.syspath_prepend(plugin_folder)
    assert {"broken", "carrier", "gloo", "nccl", "smddp", "ucc"} <= set(backends.names())
    code = (
        "import os; import torch, torch.distributed as dist\n"
        "dist.init_process_group(os.environ['LAUNCHLIB_BACKEND']); x = torch.ones(1); dist.all_reduce(x)\n"
        "print(dist.get_backend(), x.item(), os.environ['CARRIER_HOSTS'], os.environ['CARRIER_MODE'])\n"
        "dist.barrier(); dist.destroy_process_group()"
    )
    result = direct("localhost:2", backend="carrier", env={"CARRIER_MODE": "mine"}).run(
        ["python", "-c", code]
    )
    assert result.stdout(1).splitlines()[-1] == "carrier 2.0 1 mine"
    with pytest.raises(SpecError, match=r"'broken' failed to load.*DoesNotExist"):
        backends.get("broken")


def test_a_backend_defined_on_the_spot(monkeypatch):
    class Picky(Backend):
        name, modules, programs = "picky", (), ("no-such-tool",)

    monkeypatch.setattr(backends.registry, "_registered", dict(backends.registry._registered))
    backends.register(Picky)
    with pytest.raises(SpecError, match="exists already"):
        backends.register(Picky)
    with pytest.raises(
        HostError, match="localhost: the backend picky cannot run here: no-such-tool is not on"
    ):
        direct(backend="picky").run("hostname")


def test_a_backend_may_have_options_of_its_own():
    class Tuned(Backend):
        name, modules = "tuned", ()

        def __init__(self, rings):
            self.rings = rings

        def variables(self, host, world_hosts):
            return {"RINGS": self.rings}

    assert direct(backend=Tuned(2)).run(["printenv", "RINGS"]).stdout(0) == "2\n"
    assert len({direct(backend=Tuned(rings)) for rings in (2, 2, 3)}) == 2


@pytest.mark.parametrize(
    ("members", "message"),
    [({}, "needs a name"), ({"name": "mine", "libraries": "libx.so"}, r"write \['libx.so'\]")],
)
def test_a_malformed_backend_is_refused(members, message):
    with pytest.raises(SpecError, match=message):
        direct(backend=type("Mine", (Backend,), members)())


@pytest.mark.parametrize(
    ("backend", "reason"),
    [
        ("nccl", "no GPU is visible"),
        ("smddp", "has no module smdistributed.dataparallel"),
        (backends.Ucc(library="/nowhere"), "/nowhere/libucc.so.1 cannot be loaded"),
    ],
)
def test_a_backend_that_cannot_run_is_refused(backend, reason):
    with pytest.raises(HostError, match=f"localhost: the backend .*{reason}"):
        direct(backend=backend, env={"CUDA_VISIBLE_DEVICES": ""}).run("hostname")


def test_torchrun_without_torch_says_what_to_do(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    launcher = Launcher("localhost", env=EnvSpec(python=tmp_path / "bin/python"), echo=False)
    with pytest.raises(HostError, match=r"has no torch.*via='direct'"):
        launcher.run("hostname")
    assert launcher.replace(via="direct").run("hostname").ok
