"""Hosts that differ in ways that would spoil a run in silence."""

import os

import pytest

from launchlib import EnvSpec, Launcher, Notice, Policy

pytestmark = pytest.mark.filterwarnings("ignore:launchlib")


def on(network, **options):
    return Launcher(network.hostset(1, 3), ssh=network.ssh, via="direct", backend=None, echo=False, **options)


def warnings_of(launcher, command):
    with launcher.start(command) as job:
        job.wait()
        return [event.text for event in job.events() if isinstance(event, Notice) and event.warning]


@pytest.mark.parametrize(
    ("command", "path"),
    [
        ("python -u fit.py", "fit.py"),
        ("nice python fit.py | cat", "fit.py"),
        ("cd pkg && python fit.py | cat; cd ..", "pkg/fit.py"),
        ("python -m pkg.fit", "pkg/fit.py"),
        ("bash run.sh", "run.sh"),
        ("./run.sh", "./run.sh"),
    ],
)
def test_a_script_that_differs_is_warned_of_until_it_is_mended(network, command, path):
    for host in network.hosts[:3]:
        host.write(path, f"#!/bin/sh\n# {'old' if host.name == 'node0' else 'new'}\n", 0o755)
    with on(network).connect() as cluster:
        [warning] = warnings_of(cluster, command)
        assert warning.startswith(f"{path} on node0 differs from the one on node[1-2]")
        network.hosts[0].write(path, "#!/bin/sh\n# new\n", 0o755)
        assert warnings_of(cluster, command) == []


def test_a_namesake_of_the_script_is_not_compared_in_its_place(network):
    for host in network.hosts[:3]:
        host.write("fit.py", f"# {host.user}")
        host.write("pkg/fit.py", "")
    with on(network).connect() as cluster:
        for folder in ("pkg", "~/pkg", "$HOME/pkg"):
            assert warnings_of(cluster, f"cd {folder} && python fit.py | cat") == []


def test_check_compares_scripts_and_folders(network):
    for host in network.hosts[:3]:
        host.write("fit.py", f"# {host.user}")
    report = on(network, policy=Policy(restarts=1)).check("python fit.py")
    found = [[f.text for f in host.findings if f.topic == "folder"] for host in report.hosts]
    assert [["differs" in text for text in texts] for texts in found] == [[], [True, False], [False]]


def test_restarts_in_a_folder_that_is_not_shared_are_warned_of_once(network, tmp_path):
    launcher = on(network, env=EnvSpec(sync=tmp_path), policy=Policy(restarts=1))
    [warning] = warnings_of(launcher, ["sh", "-c", '[ "$LAUNCHLIB_ATTEMPT$(ls -A)" = 1 ]'])
    assert warning.startswith("the working folder of node0 is not shared with node[1-2]")
    assert warnings_of(launcher.replace(policy=Policy()), "true") == []


def test_the_same_path_is_not_taken_for_the_same_folder(network, shared):
    launcher = on(network, env=EnvSpec(cwd=shared), policy=Policy(restarts=1))
    assert warnings_of(launcher, "true") == []
    network.hosts[2].hide(shared)
    assert "not shared with node2," in warnings_of(launcher, "true")[0]
    assert os.listdir(shared) == []
