import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launchlib.errors import SpecError
from launchlib.spec.brackets import expand
from launchlib.spec.hostfiles import read_dgl
from launchlib.spec.hosts import Host, HostSet, Share
from launchlib.spec.ranges import fold_names, fold_numbers


def slots(hosts):
    return [(host.name, host.slots) for host in hosts]


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        path = tmp_path / "hosts"
        path.write_bytes(text.encode(encoding))
        return path

    return save


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a:2,b:3", [("a", 2), ("b", 3)]),
        (" a , b\nc d ", [("a", None), ("b", None), ("c", None), ("d", None)]),
        ("a,b,a", [("a", 2), ("b", 1)]),
        ("a:2,b,a:3", [("a", 5), ("b", None)]),
        ("gpu[09-10,3]:8", [("gpu09", 8), ("gpu10", 8), ("gpu3", 8)]),
        ("r[0-1]b[1-2]", [("r0b1", None), ("r0b2", None), ("r1b1", None), ("r1b2", None)]),
        ("10.0.0.[9-10]:1", [("10.0.0.9", 1), ("10.0.0.10", 1)]),
        ("[::1]:2,fe80::1%eth0,[fd00::2]", [("::1", 2), ("fe80::1%eth0", None), ("fd00::2", None)]),
        (["a:2", Host("b", 4), "c[1-2]"], [("a", 2), ("b", 4), ("c1", None), ("c2", None)]),
    ],
)
def test_parse(text, expected):
    assert slots(HostSet.parse(text)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no hosts"),
        ([], "no hosts"),
        ("a:0", "at least 1"),
        ("a:two", "whole number"),
        ("a:2222", "port=2222"),
        ("a 8", "slots or a port"),
        ("a: 8", "write a:8,"),
        ("a:0,1,2", "CUDA_VISIBLE_DEVICES"),
        ("~/cluster/hosts", "from_file"),
        ("a:2 slots=3", "two values"),
        ("a colour=red", "unknown option"),
        ("n[1-999999999]", "100,000"),
        ("n[1-999]x[1-999]", "100,000"),
        ("n[3-1]", "backwards"),
        ("n[1-3", "brackets"),
        ("n[a-c]", "not a number"),
        ("-oProxyCommand", "not a host name"),
        ("a;b", "not a host name"),
        ("$(id)", "not a host name"),
        ("-l@a", "user"),
        ("me@a,you@a", "different user"),
        ("a port=22,a port=23", "different port"),
        ("a port=70000", "65535"),
        ({"a", "b"}, "order"),
        ({"a": 2}, "not dict"),
        (4, "not int"),
        ([4], "not 4"),
    ],
)
def test_bad_hosts_are_explained(text, message):
    with pytest.raises(SpecError, match=message):
        HostSet.parse(text)


@pytest.mark.parametrize(
    "fields",
    [
        {"name": "a b"},
        {"name": "a\n"},
        {"slots": True},
        {"slots": "2"},
        {"address": "-x"},
        {"interface": "a b"},
    ],
)
def test_host_checks_its_fields(fields):
    with pytest.raises(SpecError):
        Host(**{"name": "a", **fields})


def test_only_a_plain_loopback_name_is_local():
    hosts = HostSet.parse("localhost,[::1],me@127.0.0.1,127.0.0.2")
    assert [host.is_local for host in hosts] == [True, True, False, False]
    assert not Host("localhost", port=22).is_local


def test_values_are_deeply_frozen_and_hide_variables():
    env = {"KEY": "hunter2"}
    hosts = HostSet([Host("a", env=env), "b"], share=Share(1, 7777))
    env["KEY"] = "changed"
    assert hosts[0].env == {"KEY": "hunter2"}
    assert {hosts: 1}[pickle.loads(pickle.dumps(hosts))] == 1
    assert "KEY" in repr(hosts)
    assert "hunter2" not in repr(hosts) + str(hosts)
    with pytest.raises(TypeError):
        hosts[0].env["KEY"] = "x"
    with pytest.raises(AttributeError):
        hosts[0].slots = 2


def test_set_operations_keep_order_and_reach():
    hosts = HostSet("n[1-4]:2", srun=True)
    assert hosts[1:3] == HostSet("n[2-3]:2", srun=True)
    assert hosts - "n2,zz" + "m,n1:1" == HostSet("n1:3,n[3-4]:2,m", srun=True)
    assert str(hosts.with_slots(None)) == "n[1-4]"
    assert HostSet.parse(hosts) is hosts
    assert "n1" in hosts
    assert Host("n1", 3) not in hosts
    with pytest.raises(SpecError, match="no hosts"):
        hosts - hosts


def test_a_share_follows_its_host():
    hosts = HostSet("a,b,c", share=Share(2, 7777))
    assert hosts[1:].share == (hosts - "a").share == Share(1, 7777)
    with pytest.raises(SpecError, match="ranks of c"):
        hosts[:2]
    with pytest.raises(SpecError, match="node_rank is 1"):
        HostSet("a", share=Share(1, 7777))


def test_folding():
    assert fold_numbers([0, 1, 2, 4]) == "0-2,4"
    assert fold_names(["g09.dc2", "g10.dc2", "g3.dc2", "login", "g4.dc2"]) == "g[09-10,3].dc2,login,g4.dc2"
    assert str(HostSet.parse("gpu01:8,gpu02:8,gpu03:4")) == "gpu[01-02]:8,gpu03:4"


def test_the_limit_counts_all_entries():
    assert fold_names(expand("n[1-100000]")) == "n[1-100000]"
    with pytest.raises(SpecError, match="100,000"):
        HostSet.parse("n[1-100000]:1,one-more")


numbers = st.builds(str.zfill, st.sampled_from(["0", "1", "2", "8", "9", "10", "11"]), st.integers(1, 3))
any_host = st.builds(
    Host,
    st.builds("n{}".format, numbers)
    | st.builds("r{}b{}".format, numbers, numbers)
    | st.builds("fd00::{}".format, numbers),
    st.sampled_from([None, None, None, 2, 5000]),
    user=st.sampled_from([None, None, None, "me@corp"]),
    port=st.sampled_from([None, None, None, 2222]),
    interface=st.sampled_from([None, None, None, "eth0:1"]),
)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(any_host, min_size=1, max_size=8, unique_by=lambda host: host.name))
def test_folded_text_parses_back(hosts):
    assert list(HostSet.parse(str(HostSet(hosts)))) == hosts
    names = tuple(host.name for host in hosts)
    assert HostSet.parse(fold_names(names)).names == names


@pytest.mark.parametrize(
    ("format", "text", "expected"),
    [
        (None, "# rack\na slots=2 max_slots=4 // note\n/* old\nb */\nc SLOTS = 3\n", "a:2,c:3"),
        (None, "a username=me port=2222 cpu=2\nb max-slots=4", "me@a:2 port=2222,b:4"),
        (None, "a:2 user=me binding=user:0,-1,3\nb ifhn=10.0.0.2", "me@a:2,b address=10.0.0.2"),
        (None, "a\na\nb\n", "a:2,b:1"),
        (None, "a\nb\n", "a,b"),
        ("mpich", "a\nb:2\n", "a:1,b:2"),
        ("pbs", "a\nb\n", "a:1,b:1"),
        ("deepspeed", "a slots=2 spare\n", "a:2"),
        ("horovod", "a slots=2\nb:4", "a:2,b:4"),
        ("slots", "a 8\nb\t4\n", "a:8,b:4"),
        ("slots", "a 8 port=2222\nb 4, c 2\nd:1 e:1", "a:8 port=2222,b:4,c:2,d:1,e:1"),
        ("slots", "gpu1 4 main.q@gpu1 UNDEFINED\nb 2 q@b.lab 0,0:0,1\nb 1 r@b <NULL>", "gpu1:4,b:3"),
        (None, "a:8 b\nc d\ne slots=2, f", "a:8,b,c,d,e:2,f"),
        ("dgl", "10.0.0.1 30050\n\n10.0.0.2\n", "10.0.0.[1-2]"),
    ],
)
def test_file_formats(saved, format, text, expected):
    assert str(HostSet.from_file(saved(text), format)) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "latin-1"])
def test_files_as_editors_save_them(saved, encoding):
    path = saved("a\tslots=2 \r\n\r\n# Zürich\r\n  b slots=1", encoding)
    assert slots(HostSet.from_file(path)) == [("a", 2), ("b", 1)]


@pytest.mark.parametrize(
    ("format", "text", "message"),
    [
        (None, "/* a\n*/\nb 8\n", r"hosts, line 3 \('b 8'\).*format='dgl'"),
        (None, "# nothing\n", "lists no hosts"),
        ("dgl", "", "lists no hosts"),
        ("dgl", "a 1 2", "line 1"),
        ("dgl", "a 30050\na 30060", "several DGL nodes"),
        ("horovod", "a", "needs a count"),
        ("slots", "gpu1 4 A100", "'A100' could be another host or a further column"),
        ("slots", "gpu1 4 cores 32", "further column"),
        ("slots", "gpu1 A100 4", "further column"),
        ("slots", "gpu1,4,A100", "further column"),
        ("slots", "a 4 me@b 4", "further column"),
        ("slots", "host slots\ngpu1 4", "line 1.*further column"),
        ("mpich", "gpu1:4 A100", "further column"),
        (None, "gpu1 slots=4 A100", "further column"),
        ("yaml", "a", "choose from"),
        (None, "a\0b", "not text"),
    ],
)
def test_bad_files_are_explained(saved, format, text, message):
    with pytest.raises(SpecError, match=message):
        HostSet.from_file(saved(text), format)


def test_a_missing_file_is_an_error(tmp_path):
    with pytest.raises(SpecError, match="No such file"):
        HostSet.from_file(tmp_path / "absent")
    with pytest.raises(SpecError, match="from_file"):
        HostSet.parse(tmp_path)


def test_dgl_nodes_keep_repeats_and_server_ports(saved):
    assert read_dgl(saved("a 30050\na 30060\nb\n")) == [("a", 30050), ("a", 30060), ("b", None)]


@pytest.mark.parametrize(
    ("hosts", "size", "dealt"),
    [
        ("a:8,b:8,c:8", 2, "a:1,b:1"),
        ("a:1,b:8", 4, "a:1,b:3"),
        ("a,b", 3, "a:2,b:1"),
        ("a:1,b:1", 4, "a:2,b:2"),
    ],
)
def test_ranks_are_dealt_over_the_hosts(hosts, size, dealt):
    assert HostSet(hosts, srun=True).spread(size) == HostSet(dealt, srun=True)


@pytest.mark.parametrize("ranks", [0, -1, 1.5, True, "2", 10**9])
def test_only_a_number_of_ranks_is_dealt(ranks):
    with pytest.raises(SpecError, match="ranks must be a whole number"):
        HostSet.parse("a,b").spread(ranks)
