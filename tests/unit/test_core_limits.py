import pytest

import lamina
from lamina import nn
from lamina.capture.tracer import capture_graph
from lamina.errors import CaptureError


@pytest.mark.parametrize("requires_grad", [False, True])
def test_in_place_op_writes_through_a_long_chain_of_views(requires_grad):
    leaf = lamina.ones(2, 3, requires_grad=requires_grad)
    view = base = leaf * 1
    for _ in range(1200):
        view = view.t()
    view.mul_(3)
    assert base.tolist() == [[3] * 3] * 2
    if requires_grad:
        base.sum().backward()
        assert leaf.grad.tolist() == [[3] * 3] * 2


def test_equal_contents_give_equal_files(tmp_path):
    contents = set()
    for _ in range(24):
        lamina.save({"weight": lamina.ones(2), "epoch": 3}, tmp_path / "state")
        contents.add((tmp_path / "state").read_bytes())
    assert len(contents) == 1 and lamina.load(tmp_path / "state")["epoch"] == 3


@pytest.mark.parametrize(
    "select", [lambda x: x.scatter(1, lamina.zeros(len(x), 1).long(), 0), lambda x: x[lamina.arange(len(x))]]
)
def test_capture_error_lists_the_ops_that_index_the_batch(select):
    module = nn.Module()
    module.forward = select
    with pytest.raises(CaptureError, match="scatter creates one, as does arange"):
        capture_graph(module, (5,))


def test_only_subscripts_accept_negative_indices():
    x, last = lamina.arange(3), lamina.tensor([-1])
    assert x[last].tolist() == [2]
    for select in x.gather, x.index_select:
        with pytest.raises(IndexError, match="Index -1"):
            select(0, last)
    with pytest.raises(IndexError, match="uint8"):
        x[lamina.tensor([1, 0, 1]).byte()]
