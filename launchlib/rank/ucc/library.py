"""Finds, loads and initialises libucc."""

from __future__ import annotations

import contextlib
import ctypes
import os
from ctypes import byref, c_uint, c_void_p
from typing import Iterator

from . import abi

SONAME = "libucc.so.1"
OLDEST_VERSION = (1, 3)

_LOG_LEVEL = "UCC_TL_UCP_LOG_LEVEL"
# Otherwise UCX takes over SIGHUP and the crash signals.
_DEFAULTS = {"UCX_DEBUG_SIGNO": "0", "UCX_ERROR_SIGNALS": ""}


class UccError(RuntimeError):
    """libucc is missing, or an operation failed or timed out."""


def timed_out(what: object, seconds: float) -> str:
    """With libucc's own words, which torch's UCC group passes on and callers look for."""
    return f"{what} timed out after {seconds:g} s (Timeout expired)"


@contextlib.contextmanager
def _default_settings() -> Iterator[None]:
    """These can be set only through the environment. The rank's children must not inherit them."""
    settings = {name: value for name, value in _DEFAULTS.items() if name not in os.environ}
    if os.environ.get(_LOG_LEVEL, os.environ.get("UCC_LOG_LEVEL", "")).lower() == "fatal":
        settings[_LOG_LEVEL] = "error"  # Library watches the log for errors
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)


def _open() -> ctypes.CDLL:
    path = os.path.expanduser(os.environ.get("LAUNCHLIB_UCC_LIBRARY") or SONAME)
    try:
        c = ctypes.CDLL(path)
        c.ucc_status_string.restype = ctypes.c_char_p
    except (OSError, AttributeError) as error:
        raise UccError(
            f"ucc: cannot load libucc from {path!r} on {os.uname().nodename}: {error}. Install it "
            f"(conda-forge's package is 'ucc') and give the path of {SONAME} as Ucc(library=...) "
            "or in LAUNCHLIB_UCC_LIBRARY."
        ) from None
    return c


class Library:
    """The process's one instance of libucc. `c` has its functions; pass them handles as `c_void_p`."""

    def __init__(self) -> None:
        self.handle = c_void_p()
        self.logged_error = False
        with _default_settings():
            self.c = _open()
            self._initialise()
        # A send or receive that fails is logged, and then its collective reports success all the same.
        # So the log is the only witness. Older releases log through UCX.
        self._log_prefix = "ucc" if hasattr(self.c, "ucc_log_push_handler") else "ucs"
        self._log_handler = abi.LogHandler(self._on_log)
        self.c[self._log_prefix + "_log_push_handler"](self._log_handler)

    def _initialise(self) -> None:
        major, minor, release = c_uint(), c_uint(), c_uint()
        self.c.ucc_get_version(byref(major), byref(minor), byref(release))
        if (major.value, minor.value) < OLDEST_VERSION:
            oldest = ".".join(map(str, OLDEST_VERSION))
            raise UccError(f"ucc: libucc {major.value}.{minor.value} is too old. Install {oldest} or later.")
        config = c_void_p()
        self.check(self.c.ucc_lib_config_read(None, None, byref(config)), "reading the UCC_* variables")
        params = abi.LibParams(abi.LIB_FIELD_THREAD_MODE, abi.THREAD_MULTIPLE)
        status = self.c.ucc_init_version(major, minor, byref(params), config, byref(self.handle))
        self.c.ucc_lib_config_release(config)
        self.check(status, "initialising libucc")

    def _on_log(self, _f: int, _l: int, _fn: int, level: int, _c: int, _text: int, _args: int) -> int:
        if level <= abi.LOG_LEVEL_ERROR:
            self.logged_error = True
        return abi.LOG_CONTINUE

    def stop_watching_log(self) -> None:
        """Call before the interpreter ends: libucc may log after that."""
        self.c[self._log_prefix + "_log_pop_handler"]()

    def describe(self, status: int) -> str:
        return str(self.c.ucc_status_string(status).decode())

    def check(self, status: int, doing: str) -> None:
        if status < 0:
            raise UccError(
                f"ucc: {doing} failed on {os.uname().nodename}: {self.describe(status)}. Check UCX_TLS "
                "and UCX_NET_DEVICES; UCC_LOG_LEVEL=info and UCX_LOG_LEVEL=info say more."
            )
