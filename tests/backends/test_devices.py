"""How GPUs are found, and what ``"auto"`` makes of them. The driver and torch's build are stand-ins."""

import shutil
import sys
import warnings

import pytest
from support.commandline import launchlib
from support.platforms import TRAIN, fake_gpus, fake_torch, torch_on_cards

from launchlib import Elastic, EnvSpec, Host, HostError, Launcher, Policy, Unavailable
from launchlib.agent import environment, hardware
from launchlib.backends import Nccl
from launchlib.collectives.ranks.group import TorchGroup
from launchlib.planning import devices, needs
from launchlib.spec.facts import Card, Driver, HostFacts

SAY_BACKEND = ["printenv", "LAUNCHLIB_BACKEND"]


@pytest.fixture
def launcher(tmp_path):
    """For a host whose driver and torch lie in ``tmp_path``: at first four GPUs and a CUDA build."""
    fake_gpus(tmp_path, 4)
    fake_torch(tmp_path)

    def make(hosts="localhost", variables=(), **options):
        given = {"LD_LIBRARY_PATH": tmp_path, "PYTHONPATH": tmp_path, **dict(variables)}
        env = EnvSpec(given, unset=["CUDA_*"])
        return Launcher(hosts, env=env, **{"via": "direct", "echo": False, **options})

    return make


def outcome(launcher):
    """The ranks' backend, their number, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = launcher.run(SAY_BACKEND)
    said = [str(warning.message) for warning in caught if warning.category is RuntimeWarning]
    return result.stdout(0).strip(), result.plan.world_size, "\n".join(said)


@pytest.mark.parametrize(("visible", "ranks"), [(None, 4), ("3,1", 2), ("0,9,1", 1), ("GPU-02,GPU-ff", 1)])
def test_slots_and_auto_follow_the_driver_without_nvidia_smi(launcher, visible, ranks):
    variables = {"CUDA_VISIBLE_DEVICES": visible} if visible else {}
    assert outcome(launcher(variables=variables)) == ("nccl", ranks, "")


def test_the_driver_is_asked_in_the_environment_that_activate_makes(tmp_path):
    fake_gpus(tmp_path, 3)
    fake_torch(tmp_path)
    activate = f"export LD_LIBRARY_PATH={tmp_path} PYTHONPATH={tmp_path} CUDA_VISIBLE_DEVICES=2,0"
    launcher = Launcher("localhost", env=EnvSpec(activate=activate), via="direct", echo=False)
    assert outcome(launcher) == ("nccl", 2, "")


def test_more_ranks_than_gpus_on_one_host_run_on_cpus_unless_nccl_is_asked_for(launcher):
    backend, ranks, said = outcome(launcher("localhost:5"))
    assert (backend, ranks) == ("gloo", 5)
    assert (
        "runs on CPUs, with gloo. localhost: nccl needs a GPU for each of the 5 ranks, and there are 4"
        in said
    )
    assert outcome(launcher("localhost:5", backend="gloo")) == ("gloo", 5, "")
    with pytest.raises(Unavailable, match="5 ranks need a GPU each, and 4 are visible"):
        launcher("localhost:5", backend="nccl").run("true")


def test_a_cpu_build_runs_on_cpus_unless_nccl_is_asked_for(launcher, tmp_path):
    fake_torch(tmp_path, "2.9.0+cpu", cuda=None)
    backend, _, said = outcome(launcher("localhost:2"))
    assert backend == "gloo" and "torch 2.9.0+cpu is a CPU build, and cannot use the 4 GPUs" in said
    with pytest.raises(Unavailable, match=r"torch 2\.9\.0\+cpu is a CPU build"):
        launcher(backend="nccl").run("true")


@pytest.mark.parametrize(
    ("driver", "variables", "words"),
    [
        ({"error": 803}, {}, "error 803: system has unsupported display driver / cuda driver .* reboot"),
        ({"error": 802}, {}, "error 802: system not yet initialized. Start nvidia-fabricmanager"),
        ({"error": 12345}, {}, "error 12345. See the host's dmesg"),
        ({}, {"CUDA_VISIBLE_DEVICES": "0,0"}, "invalid device ordinal. List each GPU once"),
        (
            {"cuda": "11.8"},
            {},
            r"too old: it runs CUDA up to 11\.8, and torch 2\.9\.0 is built for CUDA 12\.8",
        ),
        ({"capability": "3.7"}, {}, r"Stand-in GPU is too old: it has compute capability 3\.7"),
    ],
)
def test_a_driver_that_torch_could_not_use_is_refused_in_its_own_words(
    launcher, tmp_path, driver, variables, words
):
    fake_gpus(tmp_path, 4, **driver)
    for backend in ("auto", "nccl"):
        with pytest.raises(HostError, match=words) as refused:
            launcher(variables=variables, backend=backend).run("true")
        assert not isinstance(refused.value, Unavailable)


def test_a_driver_of_an_earlier_minor_version_will_do(launcher, tmp_path):
    fake_gpus(tmp_path, 1, cuda="12.2")
    assert outcome(launcher()) == ("nccl", 1, "")


def test_an_old_card_that_only_drives_the_screen_is_no_obstacle():
    cards = (Card(name="RTX 4090", capability=(8, 9)), Card(name="GTX 1050", capability=(6, 1)))
    torch = {"modules": ["torch"], "torch_has_gpu": True, "torch_cuda": (13, 0)}
    driver = Driver(cards=cards, cuda=(13, 0))
    facts = HostFacts(python="python", cwd="/", programs=["true"], gpus=2, driver=driver, **torch)

    def problem(hosts):
        request = Launcher(hosts, via="direct")._request(["true"])
        return needs.problem(request, request.lead_role, Nccl(), request.hosts[0], facts, facts)

    assert problem("localhost:1") is None
    assert "the GTX 1050 is too old" in problem("localhost")


def test_a_damaged_library_is_no_missing_one(launcher, tmp_path):
    (tmp_path / "libcuda.so.1").write_bytes(b"")
    with pytest.raises(HostError, match=r"driver does not work: .*libcuda\.so\.1: file too short"):
        launcher().run("true")


def test_a_job_that_needs_no_gpu_runs_beside_a_broken_driver(launcher, tmp_path):
    fake_gpus(tmp_path, 4, error=803)
    assert outcome(launcher("localhost:2", backend="gloo")) == ("gloo", 2, "")
    assert "error 803" in outcome(launcher(backend="gloo"))[2]  # It would have had four ranks.
    fake_torch(tmp_path, cuda=None)
    assert "error 803" in outcome(launcher("localhost:2"))[2]


@pytest.mark.parametrize("backend", ["auto", None])
def test_a_mended_driver_is_seen_on_the_same_connection(launcher, tmp_path, backend):
    fake_gpus(tmp_path, 4, error=803)
    with launcher(backend=backend).connect() as cluster:
        with pytest.raises(HostError, match="803") if backend else pytest.warns(RuntimeWarning, match="803"):
            cluster.run("true")
        fake_gpus(tmp_path, 4)
        assert cluster.run("true").plan.world_size == 4


def test_hiding_every_gpu_is_a_wish_and_naming_none_is_a_mistake(launcher, tmp_path):
    assert (
        "CUDA_VISIBLE_DEVICES='7' names no GPU" in outcome(launcher(variables={"CUDA_VISIBLE_DEVICES": 7}))[2]
    )
    fake_gpus(tmp_path, 4, hangs=True)  # So it is not even asked.
    assert outcome(launcher(variables={"CUDA_VISIBLE_DEVICES": ""})) == ("gloo", 1, "")


def test_amd_gpus_are_found_through_torchs_own_library(launcher, tmp_path):
    fake_torch(tmp_path, "2.9.0+rocm6.4", cuda=None, hip="6.4.43482")
    fake_gpus(tmp_path / "torch/lib", 3)
    shutil.move(tmp_path / "torch/lib/libcuda.so.1", tmp_path / "torch/lib/libamdhip64.so")
    assert outcome(launcher()) == ("nccl", 3, "")
    assert outcome(launcher(variables={"HIP_VISIBLE_DEVICES": "1,2"})) == ("nccl", 2, "")
    fake_gpus(tmp_path / "torch/lib", 3, error=999)
    with pytest.raises(HostError, match="hipGetDeviceCount fails with error 999"):
        launcher().run("true")


def test_intel_gpus_are_named_as_unsupported(launcher, tmp_path):
    fake_torch(tmp_path, "2.9.0+xpu", cuda=None, xpu="20250201")
    fake_gpus(tmp_path, 0)
    assert "does not support Intel's GPUs" in outcome(launcher())[2]


def test_one_line_says_what_was_chosen_and_only_with_echo(launcher, tmp_path, capfd):
    launcher("localhost:2").run("true")
    assert capfd.readouterr() == ("", "")
    line = "[launchlib] backend nccl, 2 ranks on localhost, 4 GPUs (Stand-in GPU), interface lo\n"
    twice = f"[ -e {tmp_path}/once ] || {{ touch {tmp_path}/once; exit 1; }}"
    launcher("localhost:2", echo=True, policy=Policy(restarts=1)).run(["sh", "-c", twice])
    assert capfd.readouterr().err.count(line) == 1
    launcher(variables={"CUDA_VISIBLE_DEVICES": ""}, echo=True).run("true")
    line = "[launchlib] backend gloo, 1 rank on localhost, no GPU (CUDA_VISIBLE_DEVICES=''), interface lo\n"
    assert capfd.readouterr() == ("", line)


def test_nccls_watchdog_aborts_within_seconds_unless_the_host_wants_time_for_dumps(launcher, monkeypatch):
    command = ["printenv", "TORCH_NCCL_ASYNC_ERROR_HANDLING", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"]
    assert launcher("localhost:1").run(command).stdout(0).split() == ["3", "1000"]
    monkeypatch.setenv("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "60000")
    assert launcher("localhost:1").run(command).stdout(0).split() == ["3", "60000"]


def test_the_first_example(backend_on_cards):
    """As scripts/example starts it, but warm, which spares two of three imports of torch."""
    done = launchlib("run", "--hosts", "localhost:2", "--warm", "python", TRAIN)
    assert f"backend {backend_on_cards}, 2 ranks on localhost" in done.stderr
    assert ("the job runs on CPUs" in done.stderr) == (backend_on_cards == "gloo")
    assert "rank 1 of 2 learned [1.0, -2.0, 3.0, 0.5]" in done.stdout


def test_a_torch_outside_site_packages_is_not_shipped_and_a_mixed_group_is_measured_on_cards(
    launcher, tmp_path, monkeypatch
):
    def measured_on():
        import torch.distributed as dist

        dist.get_backend = lambda group: "cpu:gloo,cuda:nccl"
        return TorchGroup().device

    torch_on_cards(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    assert launcher("localhost:1").call(measured_on) == ["cuda"]


def test_several_hosts_with_unequal_gpus(network, capfd):
    hosts = []
    for host, count in zip(network.hosts, (2, 1, 0), strict=False):
        folder = host.home / "gpus"
        fake_gpus(host.disk(folder), count)
        fake_torch(host.disk(folder))
        hosts.append(Host(host.name, env={"LD_LIBRARY_PATH": folder, "PYTHONPATH": folder}))
    launcher = Launcher(hosts, ssh=network.ssh, via="direct", echo=False)
    backend, ranks, said = outcome(launcher)
    assert (backend, ranks) == ("gloo", 4)
    assert "node2: no GPU is visible, though other hosts have some" in said
    with pytest.raises(Unavailable) as refused:
        launcher.replace(backend="nccl").run("true")
    assert list(refused.value.hosts) == ["node2"]

    launcher.replace(hosts=hosts[:2], echo=True).run("true")
    interfaces = "/".join(host.interface for host in network.hosts[:2])
    assert (
        f"nccl, 3 ranks on node[0-1], 3 GPUs (Stand-in GPU), interface {interfaces}\n"
        in capfd.readouterr().err
    )
    with pytest.raises(Unavailable, match=r"^node1: .*2 ranks need a GPU each, and 1 are visible"):
        launcher.replace(hosts=[Host(host.name, 2, env=host.env) for host in hosts[:2]]).run("true")


def test_a_node_that_others_will_join_is_not_taken_for_a_lone_host():
    facts = HostFacts(python="python", cwd="/", gpus=1, torch_has_gpu=True)
    for elastic, name in [(None, "gloo"), (Elastic(2, etcd="etcd:2379", job_id="a"), "nccl")]:
        request = Launcher("localhost:2", elastic=elastic)._request("true")
        assert needs.choose_backend(request, request.lead_role, [facts]).name == name


@pytest.mark.parametrize(
    ("text", "expected"),
    [("NCCL_SOCKET_IFNAME=ib0\n", ""), ("#NCCL_SOCKET_IFNAME=ib0\nNCCL_DEBUG=WARN\n", "lo")],
)
def test_the_interface_in_nccls_own_file_stands(launcher, tmp_path, capfd, text, expected):
    (tmp_path / "nccl.conf").write_text(text)
    command = ["sh", "-c", "echo $GLOO_SOCKET_IFNAME,$NCCL_SOCKET_IFNAME"]
    result = launcher("localhost:1", {"NCCL_CONF_FILE": tmp_path / "nccl.conf"}, echo=True).run(command)
    assert result.stdout(0) == f"lo,{expected}\n"
    assert f"interface {expected or 'as the host'}" in capfd.readouterr().err


def test_the_nccl_file_in_one_hosts_home_counts_for_that_host(network):
    network.hosts[1].write(".nccl.conf", "NCCL_SOCKET_IFNAME=ib0\n")
    plan = Launcher(network.hostset(1, 2), ssh=network.ssh, via="direct", echo=False).run("true").plan
    assert [p.env.get("NCCL_SOCKET_IFNAME") for p in plan.processes] == [network.hosts[0].interface, None]


def test_the_sites_nccl_file_is_read_as_strictly_as_nccl_reads_it(monkeypatch):
    text = "\ufeffNCCL_A=1\nNCCL_B=1\r\n\nNCCL_C = 1\n\tNCCL_D=1\nexport NCCL_E=1\nnccl_f=1\nNCCL_G==ib0"
    monkeypatch.setattr(hardware, "read_text", lambda path: text if path == "/etc/nccl.conf" else "")
    assert hardware.nccl_settings({}, "/") == ["NCCL_B", "NCCL_G"]


@pytest.fixture
def ask(tmp_path, monkeypatch):
    """The agent's question, on a host with one card of that vendor and class, and no kernel module."""
    monkeypatch.setattr(hardware, "_PCI", str(tmp_path / "pci"))
    monkeypatch.setattr(hardware, "_KERNEL_DRIVER", (str(tmp_path / "nvidiactl"),))

    def ask(vendor="0x10de", kind="0x030200"):
        (tmp_path / "pci/0000:17:00.0").mkdir(parents=True, exist_ok=True)
        (tmp_path / "pci/0000:17:00.0/vendor").write_text(f"{vendor}\n")
        (tmp_path / "pci/0000:17:00.0/class").write_text(f"{kind}\n")
        answer = hardware.driver(sys.executable, {"LD_LIBRARY_PATH": str(tmp_path)}, "/", None, False)
        return devices.absence(HostFacts(python="python", cwd="/", driver=Driver(**answer)))

    return ask


def test_cards_that_the_driver_does_not_offer_are_explained(ask, tmp_path):
    fake_gpus(tmp_path, 0)
    assert "driver does not work: its kernel module is not loaded, and cuInit fails with error 100" in ask()
    assert ask(kind="0x040300") is None  # Sound, on a login node that has the library to link with.
    assert "AMD GPUs, which only a ROCm build" in ask("0x1002", "0x120000")
    (tmp_path / "nvidiactl").touch()
    assert "Ask the scheduler for some" in ask()
    fake_gpus(tmp_path, 0, error=34)
    assert "a stub is first on LD_LIBRARY_PATH" in ask()


def test_a_host_without_a_driver_starts_no_process_to_learn_that(ask, monkeypatch):
    read = hardware.read_text
    monkeypatch.setattr(hardware, "read_text", lambda path: "" if path == "/etc/ld.so.cache" else read(path))
    monkeypatch.delattr(environment, "ask_python")
    assert ask("0x8086", "0x030000") is None
    assert "it has NVIDIA GPUs, but no libcuda.so.1" in ask()


def test_a_driver_that_hangs_is_given_up(ask, tmp_path, monkeypatch):
    fake_gpus(tmp_path, 1, hangs=True)
    monkeypatch.setattr(hardware, "_DRIVER_SECONDS", 0.2)
    assert "driver does not work: it gave no answer within 0.2 s" in ask()
