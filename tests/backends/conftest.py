import pytest
from support.platforms import fake_gpus, torch_on_cards


@pytest.fixture(params=["one GPU", "eight GPUs", "a CPU torch"])
def backend_on_cards(request, tmp_path, monkeypatch):
    """Makes this such a host, and gives what two ranks should get there."""
    fake_gpus(tmp_path, 1 if request.param == "one GPU" else 8)
    torch_on_cards(tmp_path, cuda=None if request.param == "a CPU torch" else "12.8")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return "nccl" if request.param == "eight GPUs" else "gloo"
