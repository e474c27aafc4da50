import pickle
import subprocess
import sys
from types import FunctionType

import numpy as np
import pytest

import lamina
from lamina.core.tensor_protocol import TensorProtocol
from lamina.errors import UnsupportedError


@pytest.mark.parametrize(
    ("make_tensor", "dtype", "values"),
    [
        (lambda: lamina.tensor([1, 2.5]), "float32", [1, 2.5]),
        (lambda: lamina.tensor([[1], [2]]), "int64", [[1], [2]]),
        (lambda: lamina.tensor(np.array([0.1], ">f8")), "float64", [0.1]),
        (lambda: lamina.tensor([0.1], dtype=lamina.double), "float64", [0.1]),
        (lambda: lamina.tensor([lamina.tensor(1.0), lamina.ones(()) * 2]), "float32", [1, 2]),
        (lambda: lamina.tensor([lamina.tensor(1), 2.5]), "float32", [1, 2.5]),
        (lambda: lamina.tensor([np.zeros(1)]), "float64", [[0]]),
        (lambda: lamina.tensor(range(2)), "int64", [0, 1]),
        (lambda: lamina.tensor(np.arange(6, dtype=np.uint8)[::-3]), "uint8", [5, 2]),
        (lambda: lamina.Tensor(np.arange(2)), "float32", [0, 1]),
        (lambda: lamina.Tensor(1, 2), "float32", [[0, 0]]),
        (lambda: lamina.LongTensor([1.9]), "int64", [1]),
        (lambda: lamina.ones(1).type(lamina.ByteTensor), "uint8", [1]),
        (lambda: lamina.full((1,), 2**60 + 1), "int64", [2**60 + 1]),
        (lambda: lamina.full((1,), True), "bool", [True]),
        (lambda: lamina.arange(1, 2, 0.5), "float32", [1, 1.5]),
        (lambda: lamina.zeros_like(lamina.arange(2)), "int64", [0, 0]),
        (lambda: lamina.arange(2).new_ones(1, 1), "int64", [[1]]),
        (lambda: lamina.cat([lamina.tensor([]), lamina.arange(2).view(1, 2)]), "float32", [[0, 1]]),
        (lambda: np.float64(2) * lamina.ones(1), "float32", [2]),
        (lambda: np.ones(1) - lamina.ones(1), "float64", [0]),
        (lambda: lamina.ones(1) * lamina.tensor(2, dtype=lamina.double), "float32", [2]),
        (lambda: lamina.ones(1).to("cpu", lamina.int32), "int32", [1]),
    ],
)
def test_types_and_values(make_tensor, dtype, values):
    x = make_tensor()
    assert (type(x), x.dtype, x.tolist()) == (lamina.Tensor, dtype, values)


def test_scalar_tensor_converts_to_a_python_number():
    two = lamina.tensor(2)
    assert ("abc"[two], list(range(two)), f"{two / 3:.2f}", f"{two}", float(two)) == ("c", [0, 1], "0.67", "2", 2.0)
    assert two in lamina.arange(3) and two != None and {two: 1}[two] == 1  # noqa: E711


def test_a_size_is_a_tuple():
    size = lamina.zeros(2, 3, 4).size()
    assert (size, size[1:].numel(), repr(size)) == ((2, 3, 4), 12, "lamina.Size([2, 3, 4])")


def test_printing():
    x = lamina.tensor([[0.5, -12.0]], requires_grad=True)
    assert repr(x) == "tensor([[  0.5000, -12.0000]], requires_grad=True)"
    assert repr((x * 2).double()) == "tensor([[  1., -24.]], dtype=lamina.float64, grad_fn=<cast backward>)"
    assert repr(lamina.ones(2000)) == "tensor([1., 1., 1., ..., 1., 1., 1.])"


@pytest.mark.skipif(lamina.cuda.is_available(), reason="this machine has a GPU")
def test_an_absent_device_is_an_error():
    assert not lamina.cuda.is_available() and not lamina.accelerator.is_available()
    assert lamina.ones(1, device="cpu").device == lamina.device("cpu")
    for request in (lambda: lamina.device("cuda:0"), lamina.ones(1).cuda, lambda: lamina.zeros(1, device="mps")):
        with pytest.raises(UnsupportedError, match='"cpu"'):
            request()


@pytest.mark.parametrize(
    "call", [lambda: lamina.sum([1, 2]), lambda: lamina.cat([np.ones(1)]), lambda: lamina.ones(1).add([1])]
)
def test_non_tensor_argument_error_suggests_a_conversion(call):
    with pytest.raises(TypeError, match=r"lamina\.tensor"):
        call()


def test_importing_lamina_does_not_import_numpy():
    script = (
        "import sys, lamina; assert 'numpy' not in sys.modules; from lamina.nn.functional import relu; lamina.Tensor"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_exports_are_listed_and_unknown_names_fail():
    assert {"Tensor", "nn", "save", "float32", "argmax"} <= set(dir(lamina))
    assert not hasattr(lamina, "np") and not hasattr(lamina, "apply")


def test_mixins_are_flat_and_implement_every_protocol_method():
    *mixins, base = lamina.Tensor.__bases__
    assert not any(issubclass(mixin, (base, *set(mixins) - {mixin})) for mixin in mixins)
    declared = {name for name, value in vars(TensorProtocol).items() if isinstance(value, FunctionType | property)}
    assert declared <= {name for cls in (*mixins, base) for name in vars(cls)}
    assert "sum" in declared


def test_pickling_a_view_omits_its_base():
    view = lamina.ones(100, 100)[0]
    assert len(pickle.dumps(view)) < 2000
