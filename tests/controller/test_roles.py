"""Jobs of several roles: services beside workers."""

import json
import signal
import subprocess

import pytest
from support import wait_until
from support.launching import REPORT, engine

from launchlib import EnvSpec, Host, JobFailed, Launcher, Policy, RankStarted, Role, SpecError

SERVE = """
import os, signal, socket, sys
signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("stopped") or 7))
address, port = os.environ["LISTEN"].split(":")
server = socket.create_server((address, int(port)))
print("serving", os.environ["KIND"], os.environ.get("RANK"), os.environ.get("MASTER_PORT"))
while True:
    server.accept()[0].sendall(f"{os.environ['SHARD']}@{socket.gethostname()}".encode())
"""
ASK = """
import os, socket, time

def ask(address, port):
    while True:
        try:
            return socket.create_connection((address, int(port))).recv(99).decode()
        except ConnectionRefusedError:
            time.sleep(0.01)

answers = [ask(*endpoint.split(":")) for endpoint in os.environ["SHARDS"].split()]
print(os.environ["KIND"], os.environ["RANK"], os.environ["WORLD_SIZE"], os.environ["OWN"], *answers)
"""
FOREVER = ["sleep", "600"]


def python(code):
    return ["python", "-c", code]


def local(slots=1, **options):
    return Launcher(f"localhost:{slots}", via="direct", backend=None, echo=False, **options)


def sharded(via=None):
    def own_shard(place):
        return {"SHARD": place.rank, "LISTEN": place.endpoints["store"][place.rank]}

    def all_shards(place):
        return {"SHARDS": " ".join(place.endpoints["store"]), "OWN": f"{place.node_rank}.{place.local_rank}"}

    return [
        Role("trainer", python(ASK), env={"KIND": "trainer"}, via=via, rank_env=all_shards),
        Role("store", python(SERVE), per_host=2, service=True, ports=True, rank_env=own_shard),
    ]


@pytest.mark.parametrize("via", ["direct", "torchrun", "openmpi4"])
def test_workers_reach_the_services_of_every_host(network, via):
    launcher = Launcher(network.hostset([1, 2]), ssh=network.ssh, env={"KIND": "common"}, backend=None)
    with launcher.start(sharded(engine(via))) as job:
        result = job.wait()
    for rank, own in enumerate(["0.0", "1.0", "1.1"]):
        assert result.stdout(rank) == f"trainer {rank} 3 {own} 0@box0 1@box0 2@box1 3@box1\n"
    for rank in range(4):
        assert result.stdout(rank, role="store") == "serving common None None\nstopped\n"
    started = [event for event in job.events() if isinstance(event, RankStarted)]
    assert [event.role for event in started] == ["store"] * 4 + ["trainer"] * 3
    hosts = {host.name: host for host in network.hosts}
    assert not any(hosts[event.host].outer_pid(event.pid) for event in started)
    assert result.plan.world_size == 3


def test_the_printed_plan_runs_the_same_job():
    launcher = local(2, env={"KIND": "common"})
    script = launcher.plan(sharded()).script("localhost")
    output = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.count("trainer") == output.count("stopped") == 2


def test_each_role_has_its_own_environment_and_store(tmp_path):
    (tmp_path / "own").mkdir()
    launcher = local(env=EnvSpec({"A": "launcher", "B": "launcher"}, cwd=tmp_path))
    own = EnvSpec({"A": "role", "C": "role"}, unset="B", cwd=tmp_path / "own")
    result = launcher.run(
        [
            Role("actor", python(REPORT), per_host=2, env=own, rank_env=lambda place: {"C": place.rank}),
            Role("learner", python(REPORT)),
        ]
    )
    actor, learner = json.loads(result.stdout(1)), json.loads(result.stdout(0, role="learner"))
    names = ["A", "B", "C", "RANK", "WORLD_SIZE"]
    assert [actor["env"].get(name) for name in names] == ["role", None, "1", "1", "2"]
    assert [learner["env"].get(name) for name in names] == ["launcher", "launcher", None, "0", "1"]
    assert (actor["cwd"], learner["cwd"]) == (str(tmp_path / "own"), str(tmp_path))
    assert actor["env"]["MASTER_PORT"] != learner["env"]["MASTER_PORT"]


def test_a_service_that_exits_0_and_a_role_that_ends_early_are_no_failure(tmp_path):
    roles = [
        Role("setup", ["true"], service=True),
        Role("quick", ["true"]),
        Role("slow", f"until [ -e {tmp_path}/go ]; do sleep 0.01; done; echo done"),
    ]
    with local().start(roles) as job:
        wait_until(lambda: sum(hasattr(event, "exit_code") for event in job.events(follow=False)) == 2)
        assert job.state == "running"
        (tmp_path / "go").touch()
        assert job.wait().stdout(role="slow") == "done\n"


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (python("raise KeyError('shard')"), "raised KeyError: 'shard'"),
        (["sh", "-c", "exit 3"], "exited with code 3"),
        (["sh", "-c", "kill -KILL $$"], "was killed by SIGKILL"),
        ("python -c 'exit(4)' | cat", "exited with code 4"),
    ],
)
@pytest.mark.parametrize("culprit", ["store", "trainer"])
def test_a_failure_in_any_role_fails_the_job_and_names_the_role(culprit, command, reason):
    commands = {"store": FOREVER, "trainer": FOREVER, culprit: command}
    with pytest.raises(JobFailed) as caught:
        local().run([Role(name, own, service=name == "store") for name, own in commands.items()])
    assert f"{culprit} 0 on localhost {reason}" in str(caught.value)
    assert (caught.value.cause.role, caught.value.others) == (culprit, ())


def test_a_service_that_ignores_sigterm_is_killed_and_the_job_succeeds(tmp_path):
    stubborn = ["sh", "-c", f"trap '' TERM; touch {tmp_path}/ready; exec sleep 600"]
    wait = f"until [ -e {tmp_path}/ready ]; do sleep 0.01; done"
    with local(policy=Policy(grace=0.1)).start([Role("s", stubborn, service=True), Role("w", wait)]) as job:
        assert job.wait().ok
    assert [event.signal for event in job.events() if hasattr(event, "signal")] == [None, signal.SIGKILL]


def test_a_restart_starts_the_services_again():
    roles = [
        Role("store", FOREVER, service=True),
        Role("trainer", ["sh", "-c", '[ "$LAUNCHLIB_ATTEMPT" = 1 ]']),
    ]
    with local(policy=Policy(restarts=1)).start(roles) as job:
        job.wait()
    started = [(event.attempt, event.role) for event in job.events() if isinstance(event, RankStarted)]
    assert started == [(0, "store"), (0, "trainer"), (1, "store"), (1, "trainer")]


def test_a_program_can_bind_its_port_without_reuseaddr():
    bind = python("import os, socket; socket.socket().bind(('', int(os.environ['PORT'])))")
    role = Role("w", bind, ports=True, rank_env=lambda at: {"PORT": at.endpoints["w"][0].split(":")[1]})
    assert local().run(role).ok


def test_a_place_describes_the_role_and_its_hosts():
    places = []
    roles = [
        Role("store", "serve", service=True, ports=True),
        Role("trainer", "train", via="direct", rank_env=lambda place: places.append(place) or {}),
    ]
    Launcher([Host("a", 1, address="fd00::1"), Host("b", 2)], backend=None).plan(roles)
    last = places[-1]
    assert (last.rank, last.local_rank, last.node_rank, last.host) == (2, 1, 1, "b")
    assert (last.world_size, last.local_world_size, last.has_gpus) == (3, 2, False)
    assert last.addresses == ("fd00::1", "b")
    assert [endpoint.rpartition(":")[0] for endpoint in last.endpoints["store"]] == ["[fd00::1]", "b"]
    assert list(last.endpoints) == ["store"]


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        (lambda: Role("../x", "train"), "a role's name is a word"),
        (lambda: Role("w", "train", per_host=0), "per_host of role w must be 1 or more"),
        (lambda: Role("w", "train", ports=8080), "ports of role w must be True or False"),
        (lambda: Role("w", "train", rank_env={"A": 1}), "must be a function of a Place"),
        (lambda: Role("w", "train", env=EnvSpec(sync=".")), "set sync in the launcher's"),
        (lambda: Role("s", "serve", service=True, via="torchrun"), "needs no engine"),
        (lambda: Role("s", "serve", service=True), "needs a role that is no service"),
        (lambda: [Role("w", "a"), Role("w", "b")], "a name of its own"),
        (lambda: [Role("w", "a"), "b"], "either roles or the words"),
        (lambda: Role("w", "a", rank_env=lambda at: 1 / 0), "role w raised ZeroDivisionError"),
        (lambda: Role("w", "a", rank_env=lambda at: ["A"]), "role w: variables must be a mapping"),
        (lambda: Role("w", "a", rank_env=lambda at: {"HF_TOKEN": "x"}), "HF_TOKEN is a secret"),
        (lambda: [Role(name, "a", env={"MASTER_PORT": 1234}) for name in "ab"], "the same MASTER_PORT"),
    ],
)
def test_bad_roles_are_refused(roles, message):
    with pytest.raises(SpecError, match=message):
        Launcher("localhost:1", backend=None).plan(roles())
