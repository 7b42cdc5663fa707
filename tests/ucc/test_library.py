"""Loading libucc, and the declarations that stand in for its header."""

import ctypes
import os
import re
import shutil
import subprocess
import sys

import pytest
from support import CONDA, require, require_ucc

from launchlib.rank.ucc import abi
from launchlib.rank.ucc.library import Library, UccError


def test_register_loads_nothing_and_yields_to_torchs_own_group():
    script = """
from unittest import mock
import pytest, torch, torch.distributed as dist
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
with mock.patch("torch.__version__", type(torch.__version__)("2.6.0")):
    with pytest.raises(RuntimeError, match="needs torch 2.8 or newer, not 2.6.0"):
        dist.init_process_group("ucc", store=dist.HashStore(), rank=0, world_size=1)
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
