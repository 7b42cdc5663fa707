"""The part of `ucc/api/ucc.h` that the group uses, as ctypes declarations."""

from __future__ import annotations

import enum
from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    Union,
    c_double,
    c_int,
    c_int64,
    c_size_t,
    c_uint,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
)

OK = 0
IN_PROGRESS = 1
ERR_NO_MESSAGE = -6

LIB_FIELD_THREAD_MODE = 1 << 0
THREAD_MULTIPLE = 2
CONTEXT_FIELD_OOB = 1 << 2
TEAM_FIELD_EP = 1 << 2
TEAM_FIELD_EP_RANGE = 1 << 4
TEAM_FIELD_OOB = 1 << 7
TEAM_FIELD_ID = 1 << 11
ARGS_FIELD_FLAGS = 1 << 0
ARGS_FIELD_TAG = 1 << 1
ARGS_FIELD_ACTIVE_SET = 1 << 4
FLAG_IN_PLACE = 1 << 0
FLAG_COUNT_64BIT = 1 << 2
FLAG_DISPLACEMENTS_64BIT = 1 << 3

# The header gives both more room, but only 15 bits of each tell messages apart on the wire.
MAX_TAG = 2**15 - 1
MAX_TEAM_ID = 2**15 - 1


class Coll(enum.IntEnum):
    ALLGATHER = 1 << 0
    ALLREDUCE = 1 << 2
    ALLTOALLV = 1 << 4
    BARRIER = 1 << 5
    BCAST = 1 << 6
    GATHERV = 1 << 10
    REDUCE = 1 << 11
    REDUCE_SCATTER = 1 << 12
    SCATTERV = 1 << 15


class Op(enum.IntEnum):
    SUM = 0
    PROD = 1
    MAX = 2
    MIN = 3
    BAND = 7
    BOR = 8
    BXOR = 9


class Datatype(enum.IntEnum):
    INT8 = 0 << 3
    INT16 = 1 << 3
    INT32 = 2 << 3
    INT64 = 3 << 3
    UINT8 = 5 << 3
    FLOAT32 = 11 << 3
    FLOAT64 = 12 << 3


OobAllgather = CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t, c_void_p, POINTER(c_void_p))
OobRequestCall = CFUNCTYPE(c_int, c_void_p)
# file, line, function, level, component, format, va_list
LogHandler = CFUNCTYPE(c_int, c_void_p, c_uint, c_void_p, c_int, c_void_p, c_void_p, c_void_p)
LOG_LEVEL_ERROR = 1
LOG_CONTINUE = 1

# Structs grow at their end between releases, and libucc copies them whole.
_ROOM_TO_GROW = ("_reserved", c_uint64 * 32)


class LibParams(Structure):
    _fields_ = (("mask", c_uint64), ("thread_mode", c_int), _ROOM_TO_GROW)


class Oob(Structure):
    _fields_ = (
        ("allgather", OobAllgather),
        ("req_test", OobRequestCall),
        ("req_free", OobRequestCall),
        ("coll_info", c_void_p),
        ("n_oob_eps", c_uint32),
        ("oob_ep", c_uint32),
    )


class ContextParams(Structure):
    _fields_ = (("mask", c_uint64), ("type", c_int), ("sync_type", c_int), ("oob", Oob), _ROOM_TO_GROW)


class TeamParams(Structure):
    _fields_ = (
        ("mask", c_uint64),
        ("flags", c_uint64),
        ("ordering", c_int),
        ("outstanding_colls", c_uint64),
        ("ep", c_uint64),
        ("ep_list", c_void_p),
        ("ep_range", c_int),
        ("team_size", c_uint64),
        ("sync_type", c_int),
        ("oob", Oob),
        ("p2p_conn", c_uint64 * 5),
        ("mem_params", c_uint64 * 2),
        ("ep_map", c_uint64 * 4),
        ("id", c_uint64),
        _ROOM_TO_GROW,
    )


class BufferInfo(Structure):
    _fields_ = (("buffer", c_void_p), ("count", c_uint64), ("datatype", c_uint64), ("mem_type", c_int))


class BufferInfoV(Structure):
    _fields_ = (
        ("buffer", c_void_p),
        ("counts", POINTER(c_uint64)),
        ("displacements", POINTER(c_uint64)),
        ("datatype", c_uint64),
        ("mem_type", c_int),
    )


class Buffer(Union):
    _fields_ = (("info", BufferInfo), ("info_v", BufferInfoV))


class ActiveSet(Structure):
    _fields_ = (("start", c_uint64), ("stride", c_int64), ("size", c_uint64))


class CollArgs(Structure):
    _fields_ = (
        ("mask", c_uint64),
        ("coll_type", c_int),
        ("src", Buffer),
        ("dst", Buffer),
        ("op", c_int),
        ("flags", c_uint64),
        ("root", c_uint64),
        ("error_type", c_int),
        ("tag", c_uint16),
        ("global_work_buffer", c_void_p),
        ("cb", c_void_p * 2),
        ("timeout", c_double),
        ("active_set", ActiveSet),
        _ROOM_TO_GROW,
    )
