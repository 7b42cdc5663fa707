"""Real etcd, real memberships; each node's ranks are a flag that its controller thread holds."""

import contextlib
import itertools
import socket
import sys
import threading
import time

import pytest
from support import wait_until
from support.etcd import PASSWORD, EtcdCluster, Link

from launchlib.elastic.membership import Membership
from launchlib.elastic.protocol import Round
from launchlib.elastic.rules import Done, GiveUp
from launchlib.errors import HostError, LaunchError, SpecError
from launchlib.spec.elastic import Elastic, Etcd

_ids = itertools.count()


class Node:
    """A controller. ``order`` says how its ranks end; ``may_stop`` holds them up once they are told to."""

    def __init__(self, job, membership, lines):
        self.job, self.membership, self.lines = job, membership, lines
        self.round = self.order = self.verdict = None
        self.may_stop = threading.Event()
        self.may_stop.set()
        self.thread = threading.Thread(target=self.control)
        self.thread.start()

    def control(self):
        membership = self.membership
        try:
            while isinstance(step := membership.next_round(), Round):
                self.job.started(self, step)
                while not (self.order or membership.wait_over(0.01)):
                    pass
                order, self.order = self.order, None
                if order not in (None, "succeed"):
                    membership.failed(order)
                self.may_stop.wait()
                self.round = None
                membership.succeeded() if order == "succeed" else membership.stopped()
            self.verdict = step
        except LaunchError as error:
            self.verdict = error
        membership.close()

    def leave(self):
        self.membership.leave()
        self.may_stop.set()
        self.thread.join()

    def says(self, text):
        wait_until(lambda: self.lines and text in self.lines[-1], what=(text, self.lines))


class Job:
    """Starts nodes, and checks at every start that they agree and that no other attempt is running."""

    def __init__(self, cluster, stack):
        self.cluster, self.stack, self.id = cluster, stack, f"job-{next(_ids)}"
        self.nodes, self.rounds, self.faults = [], {}, []

    def membership(self, name, nodes=2, *, lease=10, restarts=0, log=lambda line: None, **options):
        options = {"etcd": self.cluster.spec(), "job_id": self.id, "settle": 0.1} | options
        membership = Membership(
            Elastic(nodes, **options),
            lease=lease,
            grace=0.1,
            restarts=restarts,
            slots=2,
            gpus=0,
            name=name,
            log=log,
        )
        return self.stack.enter_context(contextlib.closing(membership))

    def node(self, name, nodes=2, **options):
        lines = []
        membership = self.membership(name, nodes, log=lines.append, **options)
        membership.join()
        self.nodes.append(node := Node(self, membership, lines))
        self.stack.callback(node.leave)
        return node

    def link(self):
        return self.stack.enter_context(contextlib.closing(Link(self.cluster)))

    def started(self, node, current):
        if self.rounds.setdefault(current.attempt, current) != current:
            self.faults.append(f"nodes disagree on attempt {current.attempt}")
        node.round = current
        if any(other.round not in (None, current) for other in self.nodes):
            self.faults.append(f"attempt {current.attempt} overlaps another")

    def trains(self, *nodes, attempt=None):
        """Wait until exactly these nodes train, in this order."""

        def agreed():
            current = nodes[0].round
            if (
                current
                and all(node.round == current for node in nodes)
                and attempt in (None, current.attempt)
            ):
                return [m.id for m in current.members] == [node.membership.id for node in nodes] and current

        return wait_until(agreed, what=[node.lines for node in nodes])

    def verdicts(self, *nodes):
        wait_until(lambda: all(node.verdict for node in nodes), what=[node.lines for node in nodes])
        return [node.verdict for node in nodes]


@contextlib.contextmanager
def job_on(cluster):
    with contextlib.ExitStack() as stack:
        yield (job := Job(cluster, stack))
    assert not job.faults
    assert len({current.master_port for current in job.rounds.values()}) == len(job.rounds)


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with EtcdCluster(tmp_path_factory.mktemp("etcd")) as cluster:
        yield cluster


@pytest.fixture
def job(etcd):
    with job_on(etcd) as job:
        yield job


def test_two_nodes_are_replaced_one_by_one_without_using_a_restart(job):
    link = job.link()
    a = job.node("a", etcd=link.endpoint, lease=1)
    a.says("not ready: 1 of 2")
    b = job.node("b")
    job.trains(a, b, attempt=0)
    for node in a, b:
        node.says("ready with hosts ['a', 'b']")
    b.leave()
    a.says("not ready")
    c = job.node("c", address="127.0.0.3")
    assert job.trains(a, c, attempt=1).members[1].address == "127.0.0.3"

    link.cut = True  # To the others this is a kill. Their ranks crash long before the lease shows why.
    c.order = "connection reset by peer"
    d = job.node("d")
    c.says("the ranks on ['a'] may still be running")
    current = job.trains(c, d, attempt=2)
    assert (current.members[0].address, current.rank_of(d.membership.id)) == ("127.0.0.3", 1)
    socket.create_server(("", current.master_port)).close()

    link.cut = False
    a.says("standing by")
    c.order = d.order = "succeed"
    assert job.verdicts(a, c, d) == [Done()] * 3
    with pytest.raises(SpecError, match=r"already finished \(it succeeded\).*new job_id"):
        job.node("e")


def test_a_range_starts_on_three_grows_shrinks_waits_and_recovers(job):
    a, b, c = (job.node(name, "2:4") for name in "abc")
    job.trains(a, b, c)
    d = job.node("d", "2:4")
    job.trains(a, b, c, d)
    a.leave()
    job.trains(d, b, c)
    b.leave()
    job.trains(d, c)
    d.leave()
    c.says("not ready: 1 of 2")
    job.trains(c, job.node("e", "2:4"))


def test_the_next_round_waits_for_every_acknowledgement(job):
    a, b, spare = (job.node(name) for name in "abc")
    job.trains(a, b, attempt=0)
    b.may_stop.clear()
    b.membership.leave()
    spare.says("stopping: hosts ['b'] left")
    b.may_stop.set()
    job.trains(a, spare, attempt=1)


def test_failures_restart_set_a_node_aside_and_end_the_job_everywhere(job):
    a, b, c = (job.node(name, restarts=2) for name in "abc")
    for attempt, (second, culprit) in enumerate([(b, b), (b, b), (c, a)]):
        job.trains(a, second, attempt=attempt)
        culprit.order = f"boom {attempt} \udc80" + "é" * 10**6 + " the end"
    first, *others = job.verdicts(a, b, c)
    assert isinstance(first, GiveUp) and others == [first, first]
    assert [ended.cause[:16] for ended in first.history] == [
        f"{n} failed: boom {i}" for i, n in enumerate("bba")
    ]
    assert str(first).endswith("the end")
    with pytest.raises(SpecError, match=r"already finished \(it failed\)"):
        job.node("d", restarts=2)


def test_success_needs_every_member(job):
    a, b = job.node("same", restarts=1), job.node("same", restarts=1)
    job.trains(a, b, attempt=0)
    a.order = "succeed"
    wait_until(lambda: a.round is None)
    b.order = "boom"
    job.trains(a, b, attempt=1)
    a.order = "succeed"
    wait_until(lambda: a.round is None)
    a.leave()
    b.order = "succeed"
    assert job.verdicts(b) == [Done()]


def test_nodes_that_race_agree(job):
    names = "abcdef"
    threads = [threading.Thread(target=job.node, args=(name, len(names))) for name in names]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    wait_until(lambda: all(node.round for node in job.nodes))
    assert sorted(member.name for member in job.rounds[0].members) == list(names)


def test_a_node_that_runs_out_of_patience_leaves_the_id_usable(job):
    [verdict] = job.verdicts(node := job.node("a", 3, wait=0.1))
    assert verdict.short and "needs 3 nodes and has 1, ['a'], after waiting 0.1 s" in str(verdict)
    node.leave()
    assert node.lines == ["not ready: 1 of 3 nodes, with hosts ['a']"]
    job.trains(job.node("a"), job.node("b"))


def test_a_mismatched_node_is_refused_and_disturbs_nobody(job):
    a = job.node("a")
    with pytest.raises(SpecError, match=r"runs with nodes=2, .* asks for nodes=2:4"):
        job.node("x", "2:4")
    job.trains(a, job.node("b"), attempt=0)


def test_ids_never_mix(job):
    ids = ["x", "x0", "x/nodes", "x%2Fnodes", "x/", "X", "x é"]
    memberships = [job.membership(name, 1, job_id=name) for name in ids]
    for membership in memberships:
        membership.join()
    for membership in memberships:
        assert [member.id for member in membership.next_round(30).members] == [membership.id]
        assert membership.wait_over(0) is None


@pytest.mark.parametrize(("value", "why"), [('{"format": 2}', "has format 2"), ("[]", ""), ("text", "")])
def test_values_of_another_format_are_refused(job, etcd, value, why):
    etcd.ctl("put", f"/launchlib/{job.id}/job", value)
    with pytest.raises(SpecError, match=f"{why}.*same launchlib version"):
        job.node("a")


def test_deleting_a_running_job_stops_it(job, etcd):
    job.trains(a := job.node("a", 1))
    etcd.ctl("del", "--prefix", f"/launchlib/{job.id}/")
    assert "was deleted from etcd" in str(job.verdicts(a)[0])
    assert a.round is None


def test_a_loopback_address_is_refused_beside_a_remote_one(job, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "localhost")
    job.node("a", address="node-a")
    with pytest.raises(SpecError, match=r"cannot reach this node at 127.0.0.1; give Elastic\(address"):
        job.node("b")


def test_a_short_outage_changes_nothing_and_a_long_one_costs_no_restart(tmp_path):
    # A restart also makes etcd forget its login tokens.
    with EtcdCluster(tmp_path, auth=True) as etcd, job_on(etcd) as job:
        a, b = job.node("a", lease=2), job.node("b", lease=2)
        job.trains(a, b, attempt=0)
        etcd.stop()
        a.says("etcd is unavailable")
        b.says("etcd is unavailable")
        before = a.membership.safe_until
        etcd.start()
        wait_until(lambda: a.membership.safe_until > before + 0.5)
        assert a.round.attempt == b.round.attempt == 0
        etcd.stop()
        wait_until(lambda: a.round is b.round is None)
        etcd.start()
        job.trains(a, b, attempt=1)


def test_training_goes_on_when_the_endpoint_in_use_dies(tmp_path):
    with EtcdCluster(tmp_path, members=3) as etcd, job_on(etcd) as job:
        leader = etcd.leader()
        spec = etcd.spec([etcd.endpoints[leader], *etcd.endpoints])
        a, b = (job.node(name, etcd=spec, lease=20, restarts=1) for name in "ab")
        job.trains(a, b, attempt=0)
        etcd.stop(leader)
        a.order = "boom"
        job.trains(a, b, attempt=1)
        b.order = "bang"
        causes = [ended.cause for ended in job.verdicts(a, b)[0].history]
        assert causes == ["a failed: boom", "b failed: bang"]


def test_a_silent_endpoint_is_passed_over(job, etcd):
    link = job.link()
    link.cut = True
    job.trains(job.node("a", 1, etcd=[link.endpoint, *etcd.endpoints]))


def test_an_absent_etcd_is_named(job):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(HostError, match=r"etcd at http://127.0.0.1:\d+: connection refused"):
            job.node("a", etcd=f"127.0.0.1:{unused.getsockname()[1]}", wait=0)


def test_tls_and_tokens_that_expire(tmp_path, monkeypatch):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "absent"))
    with EtcdCluster(tmp_path, tls=True, auth=True, token_seconds=1) as etcd, job_on(etcd) as job:
        a, b = job.node("a"), job.node("b")
        job.trains(a, b, attempt=0)
        expired = time.monotonic() + 2
        for changes, why in [
            ({"password": PASSWORD + "x"}, "authentication failed"),
            ({"user": None, "password": None}, r"give Etcd\(user="),
            ({"cert": etcd.folder / "named.crt", "key": etcd.folder / "named.key"}, "without a CN"),
            ({"ca": None}, "TLS failed.*CERTIFICATE_VERIFY_FAILED"),
            ({"cert": None, "key": None}, "cert and key"),
        ]:
            with pytest.raises(HostError, match=why) as caught:
                job.node("x", etcd=etcd.spec(**changes), lease=1)
            assert PASSWORD not in str(caught.value)
        wait_until(lambda: time.monotonic() > expired)
        a.order = b.order = "succeed"
        assert job.verdicts(a, b) == [Done(), Done()]


def test_a_missing_file_or_package_is_named(job, tmp_path, monkeypatch):
    with pytest.raises(SpecError, match=r"cannot load ca '.*absent.pem'"):
        job.node("a", etcd=Etcd("127.0.0.1", ca=tmp_path / "absent.pem"))
    monkeypatch.setitem(sys.modules, "etcd3gw", None)
    with pytest.raises(SpecError, match=r"launchlib\[etcd\]"):
        job.node("a")
