"""What the checks share. Values differ by rank and position, so misrouted data cannot pass."""

import contextlib
import os
import time
from datetime import timedelta

import torch

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
RANKS = range(SIZE)
NEXT, PREVIOUS, LAST = (RANK + 1) % SIZE, (RANK - 1) % SIZE, SIZE - 1
PATIENCE = timedelta(seconds=60)
SHORT = timedelta(seconds=0.3)

INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, torch.bool]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COMPLEX = [torch.complex64, torch.complex128]
UNREDUCIBLE = [torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn]
FOLDS = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def data(rank, dtype=torch.float32, shape=(3, 4), part=0):
    """Small whole numbers, so that every order of reduction gives the same floats."""
    values = torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(100 * rank + part))
    if dtype == torch.bool:
        return values > 0
    return (values + 1j * values.flip(0) if dtype.is_complex else values).to(dtype)


def blank(dtype=torch.float32, shape=(3, 4)):
    return data(99, dtype, shape)


def reduced(tensors, op="SUM"):
    result, *others = tensors
    for tensor in others:
        result = FOLDS[op](result, tensor)
    if op == "AVG" and result.is_complex():
        return torch.complex(result.real / len(tensors), result.imag / len(tensors))
    return result / len(tensors) if op == "AVG" else result


def same(actual, expected, what=""):
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            same(*pair, what)
    else:
        assert actual.dtype == expected.dtype, what
        assert torch.equal(actual, expected), f"{what}: {actual} != {expected}"


@contextlib.contextmanager
def raises(kind, *words):
    try:
        yield
    except kind as error:
        assert all(word in str(error) for word in words), f"{words} not in {error}"
    else:
        raise AssertionError(f"no {kind.__name__} with {words}")


def until(condition):
    deadline = time.monotonic() + PATIENCE.total_seconds()
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def transposed(tensor):
    return tensor.t().contiguous().t()


@contextlib.contextmanager
def variable(name, value):
    before = dict(os.environ)
    os.environ[name] = value
    yield
    os.environ.clear()
    os.environ.update(before)
