import pickle

import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launchlib.errors import SpecError
from launchlib.spec.elastic import Elastic, Etcd


def test_equal_spellings_give_equal_values():
    spec = Elastic(" 2 : 4 ", etcd="A:1, [::1] b:2,", job_id="x")
    assert (spec.min_nodes, spec.max_nodes) == (2, 4)
    assert spec.etcd.endpoints == ("http://a:1", "http://[::1]:2379", "http://b:2")
    assert spec == pickle.loads(pickle.dumps(spec)) == attrs.evolve(spec, etcd=spec.etcd.endpoints)
    assert Elastic(2) == Elastic("2:2")
    assert Etcd("a", ca="ca.pem").endpoints == ("https://a:2379",)


@pytest.mark.parametrize("nodes", [0, -1, "4:2", "0:2", "2:", "2-4", 2.0, True, None])
def test_bad_node_counts(nodes):
    with pytest.raises(SpecError, match="MIN:MAX"):
        Elastic(nodes)


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"etcd": "a"}, "needs a job_id"),
        ({"job_id": "x"}, "give etcd too"),
        ({"etcd": "a", "job_id": "x" * 1025}, "1,025 characters; the limit is 1,024$"),
        ({"etcd": "a", "job_id": " "}, "job_id must be"),
        ({"etcd": "a", "job_id": "x", "discover": list}, "leave discover out"),
        ({"etcd": "a", "job_id": "x", "address": "b:1"}, "no port"),
        ({"etcd": "a:99999", "job_id": "x"}, "not an endpoint"),
        ({"etcd": [], "job_id": "x"}, "endpoints must be"),
        ({"discover": ["a"]}, "must be a function"),
        ({"settle": float("nan")}, "settle must be"),
        ({"wait": -1}, "wait must be"),
    ],
)
def test_bad_options(options, why):
    with pytest.raises(SpecError, match=why):
        Elastic(2, **options)


def test_the_password_never_shows():
    assert "hunter" not in repr(Elastic(2, etcd=Etcd("a", user="me", password="hunter2"), job_id="x"))
    for endpoint, options in [("me:hunter,2@a", {}), ("a", {"password": "hunter2"})]:
        with pytest.raises(SpecError) as caught:
            Etcd(endpoint, **options)
        assert "hunter" not in str(caught.value)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*"a1:[]/,@?#%. é", "::1", "https://"])).map("".join))
def test_endpoints_are_refused_or_read_back_the_same(text):
    try:
        etcd = Etcd(text)
    except SpecError:
        return
    assert Etcd(etcd.endpoints) == etcd
