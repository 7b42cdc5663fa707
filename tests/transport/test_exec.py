"""What only Exec has. test_transports.py has what it shares with the other transports."""

import json
import os
import signal

import pytest
from support import faults, wait_until, ways
from support.commandline import launchlib

from launchlib import Exec, Host, HostError, Launcher, Policy, SpecError
from launchlib.agent.processes import descendants
from launchlib.spec.access import Access

KUBECTL = Exec("kubectl exec -i {host} --")
# Runs what follows on this machine, whatever the host.
HERE = ["env", "HOST={host}"]


def on(transport, hosts="pod"):
    return Launcher(hosts, transport=transport, via="direct", backend=None, echo=False)


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("docker exec -i box", "needs {host}"),
        ("", "needs {host}"),
        ("docker exec '{host}", "closing quotation"),
        (None, "or a list of words"),
        (["docker", 3, "{host}"], "or a list of words"),
        ("docker\0 {host}", "NUL"),
        ("KUBECONFIG=lab kubectl exec -i {host} --", "begin it with 'env"),
    ],
)
def test_a_bad_command_is_refused(command, complaint):
    with pytest.raises(SpecError, match=complaint):
        Exec(command)


@pytest.mark.parametrize("seconds", [0, True, "3", float("nan")])
def test_a_bad_timeout_is_refused(seconds):
    with pytest.raises(SpecError, match="connect_timeout"):
        Exec("docker exec -i {host}", connect_timeout=seconds)


@pytest.mark.parametrize(
    ("transport", "hosts", "complaint"),
    [
        ("kubectl exec -i {host} --", "pod", r"must be Exec\(...\)"),
        (KUBECTL, "localhost:2", "would not be used"),
        (KUBECTL, "me@pod", "pod has a user or a port"),
        (KUBECTL, [Host("pod", port=22)], "pod has a user or a port"),
        (KUBECTL, "--privileged", "not a host name"),
        (KUBECTL, "pod;true", "not a host name"),
    ],
)
def test_a_launcher_that_would_not_do_as_it_reads_is_refused(transport, hosts, complaint):
    with pytest.raises(SpecError, match=complaint):
        on(transport, hosts)


def test_only_the_host_is_filled_in_and_the_program_is_found_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = Exec("""./enter pod/{host} '{"name": "{host}"}' {0} $HOME""")._words(Host("a.b"))
    assert words == [f"{tmp_path}/enter", "pod/a.b", '{"name": "a.b"}', "{0}", "$HOME"]


def test_a_record_keeps_it_and_an_older_one_means_ssh():
    launcher = on(Exec(KUBECTL.command, connect_timeout=7))
    access = Access(launcher.hosts, launcher.ssh, Policy(), transport=launcher.transport)
    stored = json.loads(json.dumps(access.to_dict()))
    assert Access.from_dict(stored) == access
    del stored["transport"]
    assert Access.from_dict(stored).transport is None


def test_a_plan_names_the_program_and_does_not_run_it():
    assert "# A launch reaches the hosts through kubectl." in str(on(KUBECTL).plan("true"))


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("no-kubectl exec -i {host} --", "pod: cannot run no-kubectl: No such file"),
        ("nsenter --net=/nowhere/{host}", "pod: the agent did not start. nsenter said: .*open /nowhere/pod"),
        (["sh", "-c", "exit 3", "{host}"], "did not start. sh exited with code 3, and said nothing"),
        (["sh", "-c", '"$@" </dev/null', "{host}"], "carries no input; kubectl, docker and podman need -i"),
    ],
)
def test_a_program_that_fails_is_quoted(command, complaint):
    with pytest.raises(HostError, match=complaint):
        on(Exec(command)).run("true")


def test_a_check_reports_the_host_that_is_missing_and_examines_the_other(network, tmp_path):
    report = on(Exec(ways.nsenter(network.hosts[:1], tmp_path)), "node0,gone").check()
    there, gone = report.hosts
    assert there.python == f"{network.hosts[0].python}3" and not report.ok
    assert "nsenter said" in gone.findings[0].text


def test_a_terminal_is_refused(network):
    with pytest.raises(HostError, match="has a terminal, which would garble it; leave out -t"):
        on(Exec(["ssh", "-tt", "-F", network.ssh.config_file, "{host}"]), "node0").run("true")


def test_a_program_that_hangs_is_ended():
    hanging = Exec(["sh", "-c", "sleep 600", "{host}"], connect_timeout=0.2)
    with pytest.raises(HostError, match=r"(?s)within 0.2 s. sh said: nothing.*Exec\(connect_timeout"):
        on(hanging).run("true")


def test_ranks_outlive_the_program_and_its_process_group(network, tmp_path):
    host = network.hosts[0]
    launcher = on(Exec(ways.nsenter([host], tmp_path)), "node0")
    with launcher.start(["sh", "-c", "echo ready; until [ -e go ]; do sleep 0.05; done"]) as job:
        wait_until(lambda: faults.helpers(host).get("keeper"))
        started = [pid for pid in descendants(os.getpid()) if faults.name_of(pid) == "nsenter"]
        os.killpg(os.getpgid(started[0]), signal.SIGKILL)
        host.write("go", "")
        assert job.wait(60).ok


def test_the_command_line():
    flags = ["run", "--hosts", "pod", "--via", "direct", "--backend", "none"]
    assert "pod\n" in launchlib(*flags, "--exec", " ".join(HERE), "printenv", "HOST").stdout
    assert "no effect without --exec" in launchlib(*flags, "--exec-timeout", "3", "true", code=2).stderr
