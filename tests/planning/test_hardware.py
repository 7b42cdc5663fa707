"""What a check finds in GPUs and InfiniBand. The driver, sysfs and NCCL's log are stand-ins."""

import resource

import pytest
from support.platforms import fake_gpus, fake_torch

from launchlib import Backend, EnvSpec, Host, HostReport, Launcher
from launchlib.agent import hardware as host_hardware
from launchlib.planning import hardware
from launchlib.spec.facts import HostFacts, RdmaPort

NCCL = "gpu01:4021:4077 [0] NCCL INFO"


def check(tmp_path, hosts="localhost", backend=None, **variables):
    env = EnvSpec({"LD_LIBRARY_PATH": tmp_path, "PYTHONPATH": tmp_path, **variables}, unset=["CUDA_*"])
    [host] = Launcher(hosts, env=env, via="direct", backend=backend).check()
    return [(finding.is_error, finding.text) for finding in host.findings]


def test_a_card_that_others_have_filled_is_named_as_the_job_numbers_it(tmp_path):
    fake_gpus(tmp_path, 4, used=[10**9, 0, 0, 71 * 10**9])
    fake_torch(tmp_path)
    [(is_error, text)] = check(tmp_path, CUDA_VISIBLE_DEVICES="0,3")
    assert not is_error and text.startswith("other processes hold 71 GB of 80 GB on cuda:1. nvidia-smi lists")
    assert check(tmp_path, "localhost:3") == []


@pytest.mark.parametrize(
    ("driver", "remedy"), [({"cuda": "11.4"}, "Install a torch for CUDA 11"), ({"error": 803}, "reboot")]
)
def test_a_bad_driver_is_said_once_and_is_an_error_if_the_job_needs_it(tmp_path, driver, remedy):
    fake_gpus(tmp_path, 1, **driver)
    fake_torch(tmp_path)
    for backend in ("auto", None):
        [(is_error, text)] = check(tmp_path, backend=backend)
        assert is_error == bool(backend) and remedy in text


def test_one_broken_driver_does_not_put_the_other_hosts_on_gloo(network):
    hosts = []
    for host, driver in zip(network.hosts, [{}, {"error": 802}, {"cuda": "11.4"}], strict=False):
        folder = host.home / "gpus"
        fake_gpus(host.disk(folder), 1, **driver)
        fake_torch(host.disk(folder))
        hosts.append(Host(host.name, env={"LD_LIBRARY_PATH": folder, "PYTHONPATH": folder}))
    good, broken, old = Launcher(hosts, ssh=network.ssh, via="direct").check()
    assert good.backend == "nccl"
    for host, words in ((broken, "error 802"), (old, "too old")):
        [finding] = host.findings
        assert finding.is_error and words in finding.text


def host_with(*states, layer="InfiniBand", memlock=None):
    ports = tuple(RdmaPort(f"mlx5_{n}:1", state, layer) for n, state in enumerate(states))
    return HostFacts(python="python", cwd="/", rdma_ports=ports, memlock=memlock)


@pytest.mark.parametrize(
    ("host", "peer", "words"),
    [
        (host_with("DOWN"), host_with("DOWN"), "InfiniBand is down (mlx5_0:1 is DOWN). Check the cable"),
        (host_with("INIT"), host_with("ACTIVE"), "start opensm"),
        (host_with("ACTIVE", "DOWN"), host_with("ACTIVE", "ACTIVE"), "another host has 2 (mlx5_1:1 is DOWN)"),
        (
            host_with(),
            host_with("ACTIVE"),
            "it has 0 active RDMA ports, and another host has 1. Check the card",
        ),
        (host_with("ACTIVE", memlock=8 << 20), host_with(), "may lock only 8.4 MB"),
        (host_with("ACTIVE", "DOWN"), host_with("DOWN", "ACTIVE"), None),
        (host_with("DOWN", layer="Ethernet", memlock=8 << 20), host_with(), None),
        (host_with("ACTIVE", memlock=64 << 30), host_with(), None),
    ],
)
def test_ports_and_memlock_matter_between_hosts(host, peer, words):
    def found(hosts):
        return [f.text for f in hardware.findings(Launcher(hosts)._request("true"), 1, host, [host, peer])]

    assert [words in text for text in found("a,b")] == [True] * bool(words)
    assert found("a") == []


@pytest.mark.parametrize(
    ("capabilities", "is_exempt"), [("00000000a80425fb", False), ("0000000000004000", True)]
)
def test_the_right_to_lock_memory_lifts_the_limit(monkeypatch, capabilities, is_exempt):
    monkeypatch.setattr(resource, "getrlimit", {resource.RLIMIT_MEMLOCK: (65536, -1)}.get)
    monkeypatch.setattr(host_hardware, "status", lambda pid: {"CapEff": capabilities})
    assert host_hardware.memlock({}) == (None if is_exempt else 65536)


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("NCCL_IB_DISABLE set by environment to 1.", "Unset NCCL_IB_DISABLE"),
        ("NCCL_IB_DISABLE set by environment to 0.", "/dev/infiniband"),
        ("Failed to open libibverbs.so[.1]", "install rdma-core"),
        ("Failed to load libibverbs: libibverbs.so.1: cannot open shared object file", "install rdma-core"),
        ("NET/IB : No device found.", "/dev/infiniband"),
    ],
)
def test_nccls_log_gives_the_reason_for_sockets(line, remedy):
    log = f"{NCCL} {line}\n{NCCL} Using network Socket\n"
    assert remedy in hardware.on_sockets(HostReport(name="a", rdma_ports=("mlx5_0:1",)), log).text
    assert hardware.on_sockets(HostReport(name="a"), log) is None


def test_a_check_reads_sysfs_and_the_log_of_each_host(network):
    class Talkative(Backend):
        name, process_group = "talkative", "gloo"
        setup = (
            "import os\nif os.environ['NCCL_DEBUG'] == 'INFO':\n"
            f"    print('{NCCL} Using network', ['AWS Libfabric', 'Socket'][int(os.environ['RANK'])])"
        )

    for host, states in zip(network.hosts, [("4: ACTIVE",) * 2, ("4: ACTIVE", "1: DOWN")], strict=False):
        # sysfs takes no new folders, so its list of classes is replaced by one of our own.
        host.run("mkdir class && cp -a /sys/class/net class")
        for number, state in enumerate(states):
            host.write(f"class/infiniband/mlx5_{number}/ports/1/state", f"{state}\n")
            host.write(f"class/infiniband/mlx5_{number}/ports/1/link_layer", "InfiniBand\n")
        host.mount(host.disk(host.home / "class"), at="/sys/class")
    launcher = Launcher(network.hostset(1, 2), ssh=network.ssh, via="direct", backend=Talkative())
    first, second = report = launcher.replace(
        env=EnvSpec({"NCCL_DEBUG": "WARN"}, activate="ulimit -l 64")
    ).check()
    assert report.ok and "over AWS Libfabric and Socket" in report.all_reduce
    assert (first.rdma_ports, first.transport) == (("mlx5_0:1", "mlx5_1:1"), "AWS Libfabric")
    assert "sockets" not in str(first.findings) and "may lock only 66 kB" in str(second.findings)
    assert "mlx5_1:1 is DOWN" in str(second.findings) and "NCCL uses TCP sockets" in str(second.findings)
