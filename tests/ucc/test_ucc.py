"""The ucc process group, on the real libucc. The checks themselves are in ucc_checks.py."""

import ctypes
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support import CONDA, require, require_ucc

from launchlib.rank.ucc import abi
from launchlib.rank.ucc.library import Library, UccError

HERE = Path(__file__).parent
TRACE = {"UCC_COLL_TRACE": "info"}
KINDS = {
    "barrier",
    "bcast",
    "allreduce",
    "reduce",
    "reduce_scatter",
    "allgather",
    "alltoallv",
    "gatherv",
    "scatterv",
}
AT_ANY_SIZE = [
    "every_collective",
    "every_layout",
    "input_inside_output",
    "uneven_all_to_all",
    "float_sums_are_identical_on_all_ranks",
    "objects",
    "async_work_and_futures",
    "subgroups",
    "destroy_and_start_again",
]


def start_ranks(argv, size, env, log_dir, hosts=None):
    """Run a script on `size` ranks, here or spread over test hosts. Returns each rank's output."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = {
        "LAUNCHLIB_UCC_LIBRARY": str(require_ucc() / "libucc.so.1"),
        "MASTER_ADDR": hosts[0].address if hosts else "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(size),
        **env,
    }
    each, parents = size // len(hosts or [None]), []
    try:
        for index, host in enumerate(hosts or [None]):
            command = [sys.executable, HERE / "fork_ranks.py", str(index * each), str(each), log_dir, *argv]
            device = {"UCX_NET_DEVICES": host.interface if host else "lo"}
            popen = host.popen if host else subprocess.Popen
            inherited = {} if host else os.environ
            parents.append(popen(command, env={**inherited, **device, **env}, start_new_session=True))
        for parent in parents:
            parent.wait(90)
    finally:
        for parent in parents:
            if parent.poll() is None:
                os.killpg(parent.pid, 9)
                parent.wait()
    outputs = [(log_dir / f"{rank}.log").read_text() for rank in range(size)]
    codes = [(log_dir / f"{rank}.code").read_text() for rank in range(size)]
    assert set(codes) == {"0"}, f"exit codes {codes}\n" + "\n".join(output[-2500:] for output in outputs)
    return outputs


@pytest.fixture
def run_checks(tmp_path):
    def run(checks, size, env=None, hosts=None):
        outputs = start_ranks([HERE / "ucc_checks.py", *checks], size, env or {}, tmp_path, hosts)
        for output in outputs:
            assert re.findall(r"passed (\w+)", output) == checks
        return outputs

    return run


def traced(output):
    """The kinds of collective that UCC's own trace says it ran."""
    return [kind.lower() for kind in re.findall(r"coll_init: (\w+)", output)]


def assert_quiet(outputs):
    for output in outputs:
        assert not re.search(r"UC[CX] +(WARN|ERROR)|Exception|Traceback", output), output


def test_one_rank(run_checks):
    assert_quiet(run_checks([*AT_ANY_SIZE, "destroy"], 1))


def test_two_ranks_with_every_dtype_and_ddp(run_checks):
    checks = ["the_process_is_left_as_it_was", "sharing_switch", *AT_ANY_SIZE, "every_dtype_and_operation"]
    checks += ["reductions_match_gloo", "refusals", "unread_messages_die_with_their_group"]
    assert_quiet(run_checks([*checks, "functional_collectives", "ddp", "destroy"], 2))


def test_three_ranks_exit_without_destroy(run_checks):
    checks = [*AT_ANY_SIZE, "every_dtype_and_operation", "tags_and_order", "exit_with_work_in_flight"]
    assert_quiet(run_checks(checks, 3, {"TORCH_UCC_SHARED_COMM": "0"}))


def test_four_ranks_and_the_trace_shows_ucc(run_checks):
    checks = ["barrier_only", *AT_ANY_SIZE, "tags_and_order", "a_broken_transfer_fails_bystanders_too"]
    outputs = run_checks(checks, 4, {**TRACE, "UCC_TL_UCP_ALLREDUCE_KN_RADIX": "2"})
    assert set(traced(outputs[0])) == KINDS
    assert "allreduce" not in traced(outputs[0].partition("passed barrier_only")[0])
    assert_quiet(output.partition("passed tags_and_order")[0] for output in outputs)


def test_two_hosts_with_the_health_check(run_checks, network):
    # Test hosts share a kernel, so only this keeps UCX to the network.
    env = {**TRACE, "UCX_TLS": "tcp,self", "TORCH_UCC_ENABLE_HEALTH_CHECK": "1"}
    checks = ["barrier_only", *AT_ANY_SIZE, "tags_and_order", "destroy"]
    outputs = run_checks(checks, 4, env, network.hosts[:2])
    assert set(traced(outputs[0])) == KINDS
    assert "allreduce" in traced(outputs[0].partition("passed barrier_only")[0])
    assert_quiet(outputs)


def test_timeouts_and_failures_raise(run_checks):
    checks = ["a_rank_never_joins", "timeouts", "the_timeout_given_at_creation_holds"]
    run_checks([*checks, "sizes_that_disagree", "a_peer_dies"], 2, {"UCX_TLS": "sm,self"})


def test_failures_raise_over_tcp_with_the_log_turned_off(run_checks):
    run_checks(["sizes_that_disagree", "a_peer_dies"], 2, {"UCX_TLS": "tcp,self", "UCC_LOG_LEVEL": "fatal"})


def test_register_loads_nothing_and_yields_to_torchs_own_group():
    script = """
import torch.distributed as dist
from launchlib.rank.ucc import register

dist.is_ucc_available = lambda: True
register()
assert "UCC" not in dist.Backend._plugins
dist.is_ucc_available = lambda: False
register()
register()
assert "UCC" in dist.Backend._plugins
assert dist.Backend.default_device_backend_map["cpu"] == "gloo"
assert "libucc" not in open("/proc/self/maps").read()
dist.init_process_group("ucc", store=dist.HashStore(), rank=0, world_size=1)
assert "libucc" in open("/proc/self/maps").read()
"""
    env = {
        **os.environ,
        "LAUNCHLIB_UCC_LIBRARY": "",
        "LD_LIBRARY_PATH": str(require_ucc()),
        "UCX_TLS": "self",
    }
    subprocess.run([sys.executable, "-c", script], env=env, check=True, timeout=90)


@pytest.mark.parametrize("path", ["/nowhere/libucc.so.1", "libm.so.6"])
def test_a_wrong_library_says_what_to_do(monkeypatch, path):
    monkeypatch.setenv("LAUNCHLIB_UCC_LIBRARY", path)
    with pytest.raises(UccError, match=f"(?s){re.escape(path)}.*conda-forge.*LAUNCHLIB_UCC_LIBRARY"):
        Library()


def test_the_declarations_match_the_header(tmp_path):
    require_ucc()
    compiler = require(shutil.which("cc"), "needs a C compiler")
    structs = {
        "ucc_lib_params_t": abi.LibParams,
        "ucc_oob_coll_t": abi.Oob,
        "ucc_context_params_t": abi.ContextParams,
        "ucc_team_params_t": abi.TeamParams,
        "ucc_coll_buffer_info_t": abi.BufferInfo,
        "ucc_coll_buffer_info_v_t": abi.BufferInfoV,
        "ucc_coll_args_t": abi.CollArgs,
    }
    claims = [f"sizeof({name}) <= {ctypes.sizeof(struct)}" for name, struct in structs.items()]
    for name, struct in structs.items():
        fields = [field for field, _ in struct._fields_ if field != "_reserved"]
        claims += [f"offsetof({name}, {field}) == {getattr(struct, field).offset}" for field in fields]
    for prefix, members in ("COLL_TYPE", abi.Coll), ("OP", abi.Op), ("DT", abi.Datatype):
        claims += [f"UCC_{prefix}_{member.name} == {member.value}" for member in members]
    source = tmp_path / "claims.c"
    source.write_text(
        "#include <ucc/api/ucc.h>\n" + "".join(f'_Static_assert({c}, "{c}");\n' for c in claims)
    )
    subprocess.run([compiler, "-fsyntax-only", "-I", CONDA / "include", source], check=True)
