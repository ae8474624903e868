"""The `backend` fixture runs a test on every back end: that is the conformance suite."""

import pytest
import torch
from support import Backend

import fuselane as fl
from fuselane import _native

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


@pytest.fixture
def gpu():
    require_gpu()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
