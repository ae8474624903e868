"""The `backend` fixture runs a test on every back end: that is the conformance suite."""

import fuselane as fl
import pytest
import torch
from fuselane import _native
from support import Backend

BACKENDS = ["avx512", "avx2", "portable", "simulated sm_75", "simulated sm_90", "cuda"]


def require_gpu():
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")


@pytest.fixture(params=BACKENDS)
def backend(request):
    if request.param == "cuda":
        require_gpu()
        yield Backend("cuda", "cuda")
        return
    try:
        _native.use_backend(request.param)
    except fl.DeviceError as missing:
        pytest.skip(str(missing))
    yield Backend(request.param, "cpu")
    _native.use_backend(None)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        require_gpu()
    return request.param


@pytest.fixture
def gpu():
    require_gpu()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
