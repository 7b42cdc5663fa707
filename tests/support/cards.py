"""Installed as ``torch/__init__.py``: the real torch, with its CPU acting as the stand-in driver's cards.

It keeps the rules that examples break: a card must exist, NCCL wants one for each rank, and a group that is
only NCCL's is of no use to a rank with no tensor on a card. The sums are gloo's.
"""

import ctypes
import importlib.machinery
import importlib.util
import os
import runpy
import sys

_folder = os.path.dirname(os.path.dirname(__file__))
_real = importlib.machinery.PathFinder.find_spec("torch", [entry for entry in sys.path if entry != _folder])
torch = sys.modules["torch"] = importlib.util.module_from_spec(_real)
_real.loader.exec_module(torch)
dist = importlib.import_module("torch.distributed")

_is_cpu_build = not runpy.run_path(f"{_folder}/torch/version.py", {"Optional": list})["cuda"]
_state = {"card": 0, "has_tensor_on_card": False, "backend": None}
_init_process_group, _all_reduce = dist.init_process_group, dist.all_reduce


def device_count():
    driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    return (
        0
        if _is_cpu_build or driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
        else count.value
    )


def set_device(device):
    _state["card"] = getattr(device, "index", device)
    assert _state["card"] < device_count(), "CUDA error: invalid device ordinal"


def init_process_group(backend, device_id=None, **options):
    _state["backend"] = backend
    if "nccl" in backend:
        assert _state["card"] == int(os.environ["LOCAL_RANK"]), "Duplicate GPU detected"
    _init_process_group("gloo" if "nccl" in backend else backend, **options)


def all_reduce(*arguments, **options):
    is_served = _state["backend"] != "nccl" or _state["has_tensor_on_card"]
    assert is_served, "No backend type associated with device type cpu"
    return _all_reduce(*arguments, **options)


def _on_cpu(value):
    if isinstance(value, str | torch.device) and str(value).startswith("cuda"):
        _state["has_tensor_on_card"] = True
        return "cpu"
    return value


class _Cards(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.device:
            return function(*args, **kwargs or {})
        return function(*map(_on_cpu, args), **{name: _on_cpu(v) for name, v in (kwargs or {}).items()})


vars(torch.cuda).update(
    device_count=device_count,
    synchronize=lambda: None,
    set_device=set_device,
    current_device=lambda: _state["card"],
)
# torch's own code is told the truth, or it would go on to ask for streams.
torch.cuda.is_available = lambda: (
    not sys._getframe(1).f_globals["__name__"].startswith("torch") and device_count() > 0
)
vars(dist).update(init_process_group=init_process_group, all_reduce=all_reduce)
_Cards().__enter__()
