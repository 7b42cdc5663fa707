"""The conversation between a caller and a controller."""

import ast
import collections.abc
import json
import math
import pickle
import signal
import typing
from pathlib import Path

import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from launchlib import (
    SSH,
    Backend,
    Elastic,
    EnvSpec,
    Host,
    HostError,
    HostSet,
    Job,
    JobInfo,
    Launcher,
    LaunchError,
    Mpirun,
    Output,
    Policy,
    RankExited,
    Role,
    SpecError,
    Unavailable,
)
from launchlib.controller import main
from launchlib.elastic.client import EtcdError
from launchlib.jobstore.presence import Taken
from launchlib.planning.needs import Lack
from launchlib.protocol import control
from launchlib.protocol.message import frame
from launchlib.protocol.wire import Decoder

LOCAL = Launcher("localhost", via="direct", backend=None, echo=False)
MESSAGES = [cls for cls in control.CODEC.classes.values() if issubclass(cls, control.ControlMessage)]


def carried(value):
    [(head, blob)] = Decoder(bytes).feed(control.encode(control.Answer(value=value), 7))
    number, answer = control.decode(head, blob)
    assert number == 7
    return answer.value


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.binary()
scalars |= st.text() | st.sampled_from(["bytes", "foreign", "tuple", "\udcff", math.inf, signal.SIGTERM])
values = st.recursive(
    scalars | st.frozensets(st.integers(0, 7), max_size=1),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(scalars, inner),
    max_leaves=12,
)


@settings(derandomize=True, deadline=None, database=None)
@given(values)
def test_plain_values_arrive_with_their_types(value):
    assert repr(carried(value)) == repr(value)


def test_our_values_arrive_whole_with_no_pickle_and_no_module_path():
    launcher = Launcher(
        HostSet([Host("a", 2, env={"A": "1"}), "b"], srun=True),
        env=EnvSpec({"B": "\udcff"}, prepend={"PATH": "/x"}),
        backend="ucc",
        via=Mpirun("--bind-to numa"),
        ssh=SSH(user="me"),
        policy=Policy(timeout=2.5),
        elastic=Elastic("1:2", etcd="etcd:2379", job_id="7"),
    )
    request = launcher._request([Role("server", "sleep 9", service=True), Role("fit", "cd x; python fit.py")])
    assert carried(request) == request
    request = attrs.evolve(request, caller=attrs.evolve(request.caller, environ={}, python="", cwd=""))
    [(head, blob)] = Decoder(bytes).feed(control.encode(control.SurveyHosts(request=request, timeout=1)))
    assert blob == b"" and b"launchlib" not in head
    events = [Output(0, "a", "fit", 1, "stdout", b"\xff"), RankExited(0, "a", "fit", 1, None, signal.SIGINT)]
    assert repr(carried([*events, Path("/x")])) == repr([*events, Path("/x")])


def test_the_codec_knows_every_class_that_a_message_may_hold():
    """Any other would be pickled like a user's object, and tie the conversation to the place of its file."""
    seen, pending = set(), [*MESSAGES, *(cls.__orig_bases__[0] for cls in control.HANDLERS)]
    while pending:
        kind = pending.pop()
        if origin := typing.get_origin(kind):
            if origin not in (collections.abc.Callable, typing.Literal, typing.ClassVar):
                pending += [origin, *typing.get_args(kind)]
        elif isinstance(kind, type) and kind not in seen:
            seen.add(kind)
            if attrs.has(kind) or kind in MESSAGES or typing.is_typeddict(kind):
                pending += typing.get_type_hints(kind).values()
    seen |= {cls for cls in Backend.__subclasses__() if cls.__module__.startswith("launchlib.backends")}
    ours = {
        c for c in seen - {Backend} if c.__module__.startswith("launchlib.") and not typing.is_typeddict(c)
    }
    assert Host in ours
    assert [cls for cls in ours if not control.CODEC.knows(cls)] == [], "list these in control.CODEC"


def test_every_question_has_a_handler():
    assert set(control.HANDLERS) == set(control.Question.__subclasses__())
    assert {handler.__module__ for handler in control.HANDLERS.values()} == {main.__name__}


def test_the_package_imports_nothing():
    [statement] = ast.parse(Path(control.__file__).with_name("__init__.py").read_text()).body
    assert isinstance(statement, ast.Expr)


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (SpecError("no"), SpecError),
        (Taken("late"), Taken),
        (Unavailable({"a": "no MPI", "b": "no MPI"}), Unavailable),
        (EtcdError({"etcd": "down"}), HostError),
    ],
)
def test_errors_arrive_as_the_nearest_class_that_callers_know(error, kind):
    arrived = carried(error)
    assert (type(arrived), str(arrived), vars(arrived)) == (kind, str(error), vars(error))


def test_the_users_own_objects_are_pickled_together():
    seen = []
    note, count = carried([lambda: seen.append(1), lambda: len(seen)])
    note()
    assert (count(), seen) == (1, [])


def test_what_a_later_version_adds_is_passed_over_or_refused():
    def decoded(data):
        return control.decode(json.dumps([3, [data, None]]).encode(), b"")

    number, message = decoded({"CallRanks": {"job": {"Policy": {"grace": 1, "later": 2}}, "later": 2}})
    assert (number, message.job, message.payload) == (3, Policy(grace=1), b"")
    number, error = decoded({"Later": {}})
    assert number == 3 and isinstance(error, LaunchError) and "lacks Later" in str(error)


def test_a_controller_refuses_a_question_that_it_lacks_and_goes_on(monkeypatch):
    monkeypatch.setattr(control.CODEC, "classes", dict(control.CODEC.classes))

    class Later(control.Question[None]):
        pass

    with LOCAL.connect() as cluster:
        with pytest.raises(LaunchError, match="another version of launchlib, which lacks Later"):
            cluster._connection.ask(Later())
        assert cluster.run("true").ok


@pytest.mark.parametrize(("step", "age"), [(1, "an older"), (-1, "a newer")])
def test_another_version_is_refused_and_changes_nothing(monkeypatch, step, age):
    with LOCAL.start("sleep 60") as job:
        record = (job.log_dir / "job.json").read_bytes()
        with monkeypatch.context() as patch:
            patch.setattr(control, "VERSION", control.VERSION + step)
            with pytest.raises(LaunchError, match=f"cannot attach to {job.id}: the controller is of {age}"):
                Job.attach(job.id)
            with pytest.raises(LaunchError, match=f"the controller is of {age}"):
                LOCAL.run("true")  # As when launchlib is upgraded under a running notebook.
            assert [(info.id, info.state) for info in JobInfo.all()] == [(job.id, "running")]
        assert (job.log_dir / "job.json").read_bytes() == record
        assert len(job.stacks()) == 1


def test_the_greeting_never_changes():
    assert pickle.loads(control.HELLO) == {"op": "hello", "ask": 0}
    assert control.greeting() == frame(b"(dVop\nVhello\nsVask\nI0\ns.", str(control.VERSION).encode())


def test_a_reason_that_is_marked_by_its_class_travels_as_plain_text():
    [(_, blob)] = Decoder(bytes).feed(
        control.encode(control.Answer(error=Unavailable({"a": Lack("no MPI")})))
    )
    assert blob == b""
