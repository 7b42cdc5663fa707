"""What torch, gloo, NCCL and CUDA say, and whom that blames.

The fixed words are from the libraries of torch 2.14.1 and 2.16, NCCL 2.32 and CUDA 13.
No GPU produced them.
"""

import signal
import subprocess

import pytest
from support.launching import engine

from launchlib import Failure, JobFailed, Launcher, Policy, SessionBroken, Stack, Stacks, failure
from launchlib.failure import causes, wordings
from launchlib.failure.causes import Cleanup
from launchlib.failure.wordings import Meaning

PLAIN = Launcher("localhost:2", via="direct", backend=None, echo=False, policy=Policy(grace=0.5))
BACKEND = "torch.distributed.DistBackendError: "
NCCL = f"{BACKEND}NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:94, "
CUDA = "torch.AcceleratorError: CUDA error: "
GLOO = "RuntimeError: [/pytorch/third_party/gloo/gloo/transport/tcp/"
WATCHDOG = "[PG ID 0 PG GUID 0(default_pg) Rank 0] Process group watchdog thread terminated with exception: "
TIMEOUT = (
    "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE, NumelIn=1, "
    "NumelOut=1, Timeout(ms)=600000) ran for 600013 milliseconds before timing out."
)
REMOTE = (
    "NCCL error: remote process exited or there was a network error, NCCL version 2.32.7\n"
    "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting prematurely."
)
SYSTEM = "ncclSystemError: System call (e.g. socket, malloc) or external library call failed or device error."
UNIQUE_ID = (
    f"{BACKEND}[1] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via c10d key-value "
    "store by key '0', but store->get('0') got error: "
)
MONITOR = "[F101 ProcessGroupNCCL.cpp:1] Terminating the process after attempting to dump debug info, due to "
NCCL2 = "[rank0]:[E101 10:00:00.000 ProcessGroupNCCL.cpp:1] [TC][rank=0][name=0] "
ABORTING = "Aborting process on rank 0 due to "
NCCL2_TIMEOUT = f"{ABORTING}timeout - timeout watchdog detected operation timeout"
FRAMES = "Exception raised from checkTimeout at /pytorch/torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp:6\n"
FRAMES += f"frame #0: c10d::ProcessGroupNCCL::Watchdog::run() + 0x80 ({'/long' * 30}/libtorch_cuda.so)\n" * 40
TABLE = {
    Meaning.OWN: [
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity",
        f"{CUDA}out of memory",
        f"{CUDA}peer access is not supported between these two devices",
        f"{NCCL}unhandled cuda error\nncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\n"
        "Cuda failure 217 'peer access is not supported between these two devices'",
        f"{NCCL}unhandled system error\n{SYSTEM}\nLast error:\nError while creating shared memory segment",
        f"{NCCL}invalid usage\nLast error:\nDuplicate GPU detected : rank 0 and rank 1 both on CUDA device 1",
        "torch.distributed.DistNetworkError: The server socket has failed to listen on any local network "
        "address. port: 29500, useIpv6: false, code: -98, name: EADDRINUSE",
        "TimeoutError: the data server timed out after 5 s",
        "ValueError: no peer review for gloo",
    ],
    Meaning.BROKE_THE_DEVICE: [
        f"{CUDA}device-side assert triggered\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1",
        f"{CUDA}an illegal memory access was encountered",
        f"{CUDA}an illegal instruction was encountered",
        f"{CUDA}unspecified launch failure",
        f"{CUDA}misaligned address",
        f"{CUDA}hardware stack error",
        f"{CUDA}invalid program counter",
        f"{CUDA}operation not supported on global/shared address space",
        f"{CUDA}the launch timed out and was terminated",
        f"{CUDA}uncorrectable ECC error encountered",
        f"{CUDA}uncorrectable NVLink error detected during the execution",
        f"{CUDA}Invalid access of peer GPU memory over nvlink or a hardware error",
    ],
    Meaning.TIMED_OUT: [
        BACKEND + TIMEOUT,
        f"{BACKEND}[Rank 0] Work WorkNCCL(SeqNum=7, OpType=ALLREDUCE) timed out in blocking wait.",
        f"{UNIQUE_ID}wait timeout after 600000ms, keys: /default_pg/0//cuda//0",
        f"{GLOO}unbound_buffer.cc:78] Timed out waiting 1800000ms for recv operation to complete",
        "RuntimeError: Work timed out during finalize",
        "RuntimeError: [Rank 0]: Ranks 1 failed to pass monitoredBarrier in 2000 ms",
        "torch.distributed.DistStoreError: Timed out after 601 seconds waiting for clients.",
    ],
    Meaning.LOST_A_PEER: [
        BACKEND + REMOTE,
        f"{BACKEND}NCCL communicator was aborted on rank 1.",
        f"{NCCL}unhandled system error\n{SYSTEM}\nLast error:\n"
        "socketProgress: Connection closed by remote peer gpu02<40312>",
        "RuntimeError: NCCL Recv failed: unhandled system error \nNCCL Last Error: "
        "socketProgress: Connection closed by remote peer gpu02<40312>",
        f"{UNIQUE_ID}Connection reset by peer",
        f"{GLOO}pair.cc:547] Connection closed by peer [10.0.0.2]:4242",
        f"{GLOO}pair.cc:537] Read error [10.0.0.2]:4242: Connection reset by peer",
        "torch.distributed.DistNetworkError: Failed to recv, got 0 bytes. Connection was likely closed.",
    ],
}


def abort_with(what):
    return (
        f"terminate called after throwing an instance of 'c10::DistBackendError'\n  what():  {what}\n{FRAMES}"
    )


def nccl2_abort(line):
    return f"{NCCL2}{line}\n{NCCL2}Waiting 1000ms for health check and flight recorder dump before aborting\n"


def aborted(rank, output):
    return failure.ended("host", "worker", rank, -signal.SIGABRT, "Fatal Python error: Aborted\n", output)


def stack(rank, function, *collectives):
    """In a function of torch.distributed, or of the user's if its name says so."""
    file = (
        "/p/data.py"
        if function.startswith("load")
        else "/site-packages/torch/distributed/distributed_c10d.py"
    )
    text = f'Thread 0x1:\n  File "{file}", line 9 in {function}\n  File "/p/train.py", line 4 in <module>\n'
    return Stack("worker", rank, "host", text, collectives=collectives)


@pytest.mark.parametrize(("meaning", "text"), [(key, text) for key, texts in TABLE.items() for text in texts])
def test_what_each_wording_means(meaning, text):
    found = failure.raised("host", "worker", 0, f'Traceback:\n  File "t.py", line 1, in f\n{text}\n{FRAMES}')
    assert (failure.meaning_of(found), found.is_consequence) == (meaning, meaning.is_reaction)


@pytest.mark.parametrize(
    ("output", "headline", "is_consequence"),
    [
        (abort_with(WATCHDOG + TIMEOUT), TIMEOUT, True),
        (abort_with(WATCHDOG + REMOTE), REMOTE.splitlines()[0], True),
        (abort_with(f"{WATCHDOG}CUDA error: unspecified launch failure"), "CUDA error: unspecified", False),
        (f"{MONITOR}collective timeout or exception.", "Terminating the process", True),
        (f"{MONITOR}ProcessGroupNCCL watchdog hang.", "Terminating the process", False),
        (nccl2_abort(NCCL2_TIMEOUT), NCCL2_TIMEOUT, True),
        (nccl2_abort(f"{ABORTING}error - nccl hit async error: remote process exited or"), ABORTING, True),
        (nccl2_abort(f"{ABORTING}error - timeout watchdog detected operation error"), ABORTING, False),
        ("terminate called after throwing an instance of 'int'\n", "an uncaught C++ exception, int", False),
        ("terminate called without an active exception\n", "terminate called without", False),
    ],
)
def test_an_abort_leads_with_its_reason(output, headline, is_consequence):
    found = aborted(0, f"gloo: Connection reset by peer, retrying\n{output}")
    message = failure.explain([found], Stacks())
    assert message.startswith(f"rank 0 on host was killed by SIGABRT: {headline}")
    assert "frame #" not in message
    assert found.is_consequence is is_consequence


def test_a_kernels_assertion_is_found_in_the_output():
    said = "/a/Loss.cu:250: nll_loss_kernel: block: [0,0,0], thread: [3,0,0] Assertion `t >= 0` failed.\n"
    assert wordings.kernel_assertion(said * 2) == "Assertion `t >= 0` failed at Loss.cu:250"


def test_a_watchdogs_timeout_blames_the_rank_that_did_not_come():
    """Rank 1 only waits in turn, and rank 2 is not in the group."""
    waiting = {"group": "0", "name": "all_reduce", "number": 7, "is_open": True}
    stacks = [
        stack(1, "load_loss", waiting),
        stack(2, "load", {"group": "5"}),
        stack(3, "load", {"group": "0"}),
    ]
    cause, victim = causes.choose([aborted(0, abort_with(WATCHDOG + TIMEOUT))], stacks)
    assert str(cause) == (
        f"rank 3 on host did not come: it was in load (data.py:9) when rank 0 gave up waiting: {TIMEOUT}"
    )
    assert "Then rank 0 timed out, as a consequence" in failure.explain([cause, victim], Stacks())


def test_a_timeout_is_the_cause_only_if_nothing_else_is():
    timed_out = aborted(0, abort_with(WATCHDOG + TIMEOUT))
    later = failure.raised("host", "worker", 1, TABLE[Meaning.OWN][0])
    gone = Failure(reason="had exited with code 0", host="host", role="worker", rank=4)
    assert [found.rank for found in causes.choose([timed_out, later], [stack(2, "load")])] == [1, 0]
    assert [found.rank for found in causes.choose([timed_out], [stack(2, "barrier")], [gone])] == [4, 0]
    [alone] = causes.choose([timed_out], [stack(2, "barrier")])
    assert (alone.rank, alone.is_consequence) == (0, False)


@pytest.mark.parametrize("folder", ["/site-packages", "/opt/pytorch"])
def test_a_stack_names_the_collective_that_python_has_run_past(folder):
    frames = [
        {"file": "/p/train.py", "line": 3, "function": "<module>"},
        {"file": f"{folder}/torch/distributed/distributed_c10d.py", "line": 1, "function": "all_reduce"},
    ]
    begun = {"group": "0", "name": "all_reduce", "number": 7, "is_open": True, "frames": frames}
    ahead = stack(0, "load_loss", begun)
    assert ahead.where == "in all_reduce (train.py:3), with Python ahead in load_loss (data.py:9)"
    assert "Its all_reduce, number 7 in group 0, began at:" in Stacks((ahead,)).details()


@pytest.mark.parametrize(
    ("is_fatal", "stuck_in", "peers", "is_given_up"),
    [
        (True, "destroy_process_group", [], True),
        (False, "destroy_process_group", ["all_reduce", "load"], True),
        (False, "destroy_process_group", ["destroy_process_group", "load"], False),
        (True, "barrier", ["all_reduce", "all_reduce"], True),
        (True, "barrier", ["all_reduce", "load"], False),
        (True, "barrier", [], False),
        (True, None, ["all_reduce"], False),
    ],
)
def test_which_clean_ups_are_given_up(is_fatal, stuck_in, peers, is_given_up):
    cleanup = Cleanup(failure.raised("host", "worker", 0, "KeyError"), is_fatal, stuck_in)
    stacks = [stack(rank, function) for rank, function in enumerate(peers, 1)]
    assert causes.stuck_for_good([cleanup], stacks) == [cleanup] * is_given_up


def watchdog_script(folder, last_words):
    """Rank 0 aborts as NCCL's watchdog does, while rank 1 loads a batch."""
    return f"""
import os, sys, time
def load_batch():
    open("{folder}/up", "w")
    time.sleep(600)
if os.environ["RANK"] == "1":
    load_batch()
while not os.path.exists("{folder}/up"):
    time.sleep(0.01)
print({last_words!r}, file=sys.stderr, flush=True)
os.abort()
"""


@pytest.mark.parametrize(
    ("last_words", "reason"),
    [(abort_with(WATCHDOG + TIMEOUT), TIMEOUT), (nccl2_abort(NCCL2_TIMEOUT), NCCL2_TIMEOUT)],
    ids=["nccl", "nccl2"],
)
def test_a_job_whose_watchdog_aborts(tmp_path, last_words, reason):
    result = PLAIN.run(["python", "-c", watchdog_script(tmp_path, last_words)], check=False)
    assert str(result.error()).startswith("rank 1 on localhost did not come: it was in load_batch (<string>:")
    assert reason in str(result.error()).splitlines()[0]
    assert result.returncode == 1


def test_hosts_that_each_run_the_program_agree_on_who_did_not_come(network, shared):
    script = watchdog_script(shared, abort_with(WATCHDOG + TIMEOUT))
    program = f"""
from launchlib import Launcher
launcher = Launcher(via="direct", backend=None, echo=False)
print(launcher.run(["python", "-c", {script!r}], check=False).error().cause)
"""
    network.install_launchlib()
    env = {"PET_NNODES": "2", "PET_NPROC_PER_NODE": "1", "PET_MASTER_PORT": "23456"}
    env["PET_MASTER_ADDR"] = network.hosts[0].address
    pods = [
        host.popen([host.python, "-c", program], env={**env, "PET_NODE_RANK": str(n)}, stdout=subprocess.PIPE)
        for n, host in enumerate(network.hosts[:2])
    ]
    first, second = (pod.communicate(timeout=60)[0] for pod in pods)
    assert first == second
    assert "did not come: it was in load_batch" in str(first)


def test_a_session_is_broken_by_a_lost_cuda_context_though_the_error_was_caught():
    source = """
import sys, types
def query(): raise RuntimeError("CUDA error: device-side assert triggered\\nFor debugging")
stream = types.SimpleNamespace(query=query)
sys.modules["torch.cuda"] = types.SimpleNamespace(is_initialized=lambda: True, current_stream=lambda: stream)
"""
    with PLAIN.session() as session:
        with pytest.raises(JobFailed, match="still usable"):
            session.execute("raise RuntimeError('CUDA out of memory. Tried to allocate 2.00 GiB')")
        with pytest.raises(SessionBroken, match=r"CUDA context of rank 1 is gone \(CUDA error: device-side"):
            session.execute(source, [1])
        assert not session.is_usable


def test_the_start_of_what_open_mpi_said_is_quoted():
    error = PLAIN.replace(via=engine("openmpi4", "--mca", "plm", "absent")).run("true", check=False).error()
    assert "A requested component was not found" in str(error)
    assert "Component: absent" in str(error)


def test_both_ends_of_an_engines_long_output_are_quoted():
    said = f"{'-' * 74}\nthe reason\n\n" + "advice\n" * 900 + "its last word\n"
    lines = failure.explain(
        [Failure(reason="mpirun failed", role="worker", tail=said)], Stacks()
    ).splitlines()
    assert (lines[2], lines[-1], len(lines)) == ("  the reason", "  its last word", 22)
