"""Each spelling has its library's meaning and result type, for every type and every pair of types."""

import itertools
import warnings

import fuselane as fl
import ml_dtypes
import numpy as np
import pytest
import scipy.special
import torch
import torch.nn.functional as F
from fuselane._vocabulary import OPERATIONS
from support import ALL_DTYPES, using

NUMPY_DTYPES = [
    ml_dtypes.bfloat16 if name == "bfloat16" else np.dtype(name)
    for name in (str(dtype)[6:] for dtype in ALL_DTYPES)
    if name != "complex32"
]
NUMBERS = [True, 2, 1.5, 1 + 2j]


@pytest.fixture(autouse=True)
def quietly_and_without_compiling():
    with warnings.catch_warnings(), using("portable"):
        warnings.simplefilter("ignore")
        yield


def arity(name):
    return 1 + sum("=" not in parameter for parameter in OPERATIONS[name].parameters.split())


def cases(name, arrays, zero_dimensional):
    """Operands of each type, and for two also of each pair of types, with numbers and 0-d arrays."""
    if arity(name) != 2:
        return [(array,) * arity(name) for array in arrays]
    extras = [*NUMBERS, *zero_dimensional] if name in ("add", "mul", "div", "lt", "pow") else NUMBERS
    return itertools.product(arrays, [*arrays, *extras])


def as_complex(result):
    return result.to(torch.complex128).numpy() if isinstance(result, torch.Tensor) else result.astype(complex)


def check(function, operands, may_lack=lambda *operands: False):
    """Returns whether the library has the operation for these types."""
    try:
        expected = function(*operands)
    except (RuntimeError, TypeError, ValueError):
        return False
    # Newer torch has a complex type of bfloat16.
    if "bcomplex" in str(expected.dtype):
        return False
    described = [getattr(operand, "dtype", operand) for operand in operands]
    if may_lack(*described):
        return False
    actual = fl.fuse(function, strict=True)(*operands)
    assert (type(actual), actual.dtype) == (type(expected), expected.dtype), described
    np.testing.assert_allclose(as_complex(actual), as_complex(expected), rtol=0.02, atol=1e-3, err_msg=str(described))
    return True


def is_complex(*described):
    return "complex" in str(described) or "j" in str(described)


@pytest.mark.parametrize(
    "name", [name for name in OPERATIONS if hasattr(torch, name) or hasattr(F, name) or name == "ndtr"]
)
def test_torch(name):
    function = getattr(F, name, None) or getattr(torch.special, name, None) or getattr(torch, name)
    arrays = [torch.tensor([3, 1, 2]).to(dtype) for dtype in ALL_DTYPES]
    listed = cases(name, arrays, [array[0] for array in arrays])
    if name in ("where", "threshold", "clamp"):
        first = {
            "where": lambda a, b: (arrays[0], a, b),
            "threshold": lambda a, b: (a, 1, 7),
            "clamp": lambda a, b: (a, b),
        }
        listed = [first[name](a, b) for a, b in itertools.product(arrays, [*arrays, *NUMBERS])]
    assert sum(
        [check(function, operands, lambda *types: name == "logaddexp" and is_complex(*types)) for operands in listed]
    )


@pytest.mark.parametrize(
    ("name", "alias"), [(name, alias) for name, entry in OPERATIONS.items() for alias in entry.numpy.split()]
)
def test_numpy(name, alias):
    arrays = [np.array([3, 1, 2]).astype(dtype) for dtype in NUMPY_DTYPES]
    orders = name in ("lt", "le", "gt", "ge", "maximum", "minimum", "fmax", "fmin")
    listed = cases(name, arrays, [array[0] for array in arrays])
    if name == "where":
        listed = [(arrays[0], a, b) for a, b in itertools.product(arrays, [*arrays, *NUMBERS])]
    elif alias in ("radians", "degrees"):
        # ml_dtypes has given these only their other names.
        listed = [(array,) for array in arrays if array.dtype.name != "bfloat16"]
    assert sum(
        [check(getattr(np, alias), operands, lambda *types: orders and is_complex(*types)) for operands in listed]
    )


@pytest.mark.parametrize("name", [name for name, entry in OPERATIONS.items() if entry.scipy])
def test_scipy(name):
    arrays = [np.array([3, 1, 2]).astype(dtype) for dtype in NUMPY_DTYPES]
    assert sum(
        [
            check(getattr(scipy.special, OPERATIONS[name].scipy), operands, is_complex)
            for operands in cases(name, arrays, [])
        ]
    )


def in_place(x):
    y = x.clone()
    y.sin_().add_(x, alpha=2).clamp_(min=-1).masked_fill_(x > 1, 0).div_(0.3, rounding_mode="floor")
    F.elu(y, 0.5, inplace=True)
    y %= 3
    return y


TORCH_FORMS = [
    in_place,
    lambda x: torch.sub(x, x * x, alpha=0.5) + torch.rsub(x, 1, alpha=2) + x.addcdiv(x, x.exp(), value=3),
    lambda x: F.gelu(x, approximate="tanh") + F.softplus(x, beta=2, threshold=1) + F.hardtanh(x, max_val=0.5),
    lambda x: torch.round(x, decimals=2) + torch.logit(x, eps=0.1) + 2**x + x.abs() ** 0.3 + x.abs() ** x,
    lambda x: torch.frexp(x).mantissa * x.frexp().exponent + torch.ldexp(x, x),
    lambda x: torch.zeros_like(x) + x.new_ones(5) + torch.full_like(x, 3, dtype=torch.int8) + x.new_full((4, 1), 2.5),
    lambda x: torch.zeros(4, 5) + torch.ones((5,), dtype=x.dtype) * torch.full((4, 1), 7) + x,
    lambda x: x * torch.arange(5) + torch.arange(1, 0, -0.25, device=x.device)[:, None],
    lambda x: (torch.polar(x.abs(), x) * 1j).conj().real + torch.complex(x, x + 1).imag + (x + 1j).angle(),
    lambda x: torch.nn.Sequential(torch.nn.Mish(), torch.nn.LogSigmoid(), torch.nn.Dropout().eval())(x).detach(),
]
NUMPY_FORMS = [
    lambda x: np.frexp(x)[0] * np.frexp(x)[1] + divmod(x, 0.3)[1] + np.divmod(2, x)[0] + np.round(x, 1),
    lambda x: np.polyval([1, 2.5, -3], x.astype(np.float32)) + np.polyval(x[0], x),
    lambda x: (
        np.zeros_like(x, np.int8) + np.full_like(x, 2) + np.ones((4, 1), np.float32) + np.full(5, 3) * np.arange(5)
    ),
    lambda x: np.angle(x + 1j, deg=True) + (x * 1j).imag + np.real(x) + np.imag(x) + (x + 2j).conj().real,
    lambda x: np.sign(np.where(x > 1, np.nan, x)) + np.clip(x, None, 1) + x.view(np.int64) % 7 + np.arange(0.5, 3, 0.5),
    lambda x: np.nan_to_num(np.log(x + 0j) / (x > 0)).real,
]


@pytest.mark.parametrize("function", TORCH_FORMS)
def test_other_torch_forms(function):
    x = torch.randn(4, 5, dtype=torch.float64)
    torch.testing.assert_close(fl.fuse(function, strict=True)(x), function(x))
    assert len(fl.fuse(function).explain(x).kernels) == 1


@pytest.mark.parametrize("function", NUMPY_FORMS)
def test_other_numpy_forms(function):
    x = np.random.default_rng(0).normal(size=(4, 5))
    np.testing.assert_allclose(fl.fuse(function, strict=True)(x), function(x), strict=True)
    assert len(fl.fuse(function).explain(x).kernels) == 1


def test_operations_alone_follow_torch_on_any_array():
    x = np.array([np.nan, -2.5, 8.0], np.float32)
    assert fl.sign(x).tolist() == [0, -1, 1]
    assert [part.tolist() for part in fl.frexp(x[1:])] == [[-0.625, 0.5], [2, 4]]
    assert fl.clamp(x[1:], max=1).tolist() == [-2.5, 1]
    assert fl.polyval([2, 1], torch.tensor([3.0])).tolist() == [7]
    assert fl.cat([x[1:], x[2:]], dim=0).tolist() == [-2.5, 8, 8]
    assert (
        fl.exp(np.zeros(2, np.int64)).dtype == np.float64 and fl.exp(torch.zeros(2, dtype=int)).dtype == torch.float32
    )
    assert fl.square(x[1:], out=x[1:]).tolist() == [6.25, 64]
    assert torch.vmap(lambda row: fl.ceil_div(fl.abs(row), 2))(torch.tensor([[-3, 4]])).tolist() == [[2, 2]]
    with pytest.raises(TypeError, match=r"fuselane\.exp cannot take these arguments: str"):
        fl.exp("1")


def test_an_operation_that_a_type_lacks_names_both():
    with pytest.raises(TypeError, match="`lt` is not defined for complex64"):
        fl.lt(torch.ones(2) * 1j, 1)
    with pytest.raises(TypeError, match="`bitcast` needs types of one size, not float32 and int64"):
        fl.bitcast(torch.ones(2), torch.int64)
