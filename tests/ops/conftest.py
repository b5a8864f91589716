import pytest
import torch

from shoal.ops.numba import runtime
from shoal.ops.numba.matmul import packing_space


@pytest.fixture(params=[1, 2, 5], ids="{} threads".format)
def threads(request, monkeypatch):
    """Every thread gets a part however small, and all fresh memory starts as NaN."""
    monkeypatch.setenv("SHOAL_KERNELS", "1")
    monkeypatch.setattr(runtime, "_WORK_PER_THREAD", 1)
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    torch.use_deterministic_algorithms(True)
    for part in range(request.param):
        packing_space(part)[0][:] = float("nan")
    yield
    torch.use_deterministic_algorithms(False)
    torch.set_num_threads(before)
