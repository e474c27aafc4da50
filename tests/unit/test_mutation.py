"""In-place ops change the tensors that share memory in PyTorch, and no others."""

import copy
import pickle

import pytest

import lamina
from lamina import nn
from lamina.errors import GradientError


def test_data_detach_and_state_dict_share_the_value():
    layer = nn.Linear(2, 1, bias=False)
    detached, state = layer.weight.detach(), layer.state_dict()
    layer.weight.data.fill_(2).mul_(3)
    detached.add_(1)
    state["weight"].sub_(2)
    assert layer.weight.tolist() == detached.tolist() == state["weight"].tolist() == [[5, 5]]


def test_assigning_to_data_does_not_change_earlier_aliases():
    x = lamina.ones(2, requires_grad=True)
    alias = x.detach()
    x.data = lamina.zeros(3)
    assert (x.tolist(), x.requires_grad, alias.tolist()) == ([0, 0, 0], True, [1, 1])


@pytest.mark.parametrize(
    "make_copy", [lamina.clone, lamina.tensor, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
@pytest.mark.parametrize("mutate", [lambda x: x.add_(1), lambda x: x.__setitem__(1, 7), lambda x: x[1:].zero_()])
def test_copies_are_independent(make_copy, mutate):
    x = lamina.tensor([1.0, 2.0, 3.0])
    duplicate = make_copy(x)
    mutate(x)
    assert duplicate.tolist() == [1, 2, 3] != x.tolist()


def test_ops_recorded_before_a_mutation_read_the_old_value():
    x, weight = lamina.tensor([1.0, 2.0]), lamina.ones(2, requires_grad=True)
    doubled, loss = x * 2, (x * weight).sum()
    x[0] = 10
    x.mul_(5)
    loss.backward()
    assert (doubled.tolist(), weight.grad.tolist(), x.tolist()) == ([2, 4], [1, 2], [50, 10])


def test_views_and_their_base_share_writes():
    x = lamina.zeros(2, 3)
    row, flat, transposed = x[1], x.view(-1), x.t()
    x.add_(1)
    row.mul_(2)
    transposed[0, 0] = 9
    flat[2:4] += 10
    assert x.tolist() == [[9, 1, 11], [12, 2, 2]]
    assert (row.tolist(), flat.tolist(), transposed[2].tolist()) == ([12, 2, 2], [9, 1, 11, 12, 2, 2], [11, 2])


@pytest.mark.parametrize(
    "make_copy", [lambda x: x.t().reshape(-1), lambda x: x.t().contiguous(), lambda x: x[[0, 1]], lambda x: x.flip(0)]
)
def test_ops_that_copy_in_pytorch_return_copies(make_copy):
    x = lamina.ones(2, 3)
    make_copy(x).zero_()
    assert x.sum().item() == 6


def test_overlapping_assignment_reads_before_it_writes():
    x = lamina.arange(5.0)
    x[1:] = x[:-1]
    assert x.tolist() == [0, 0, 1, 2, 3]


def test_view_of_a_mutated_tracked_base_raises():
    y = lamina.ones(4, requires_grad=True) * 2
    half = y[:2]
    y.mul_(3)
    with pytest.raises(GradientError, match="Take the view again"):
        half.sum()


def test_assignment_into_a_constant_puts_it_on_the_tape():
    x, out = lamina.tensor([1.0, 2.0], requires_grad=True), lamina.zeros(3, 2)
    for i in range(3):
        out[i] = x * i
    out.sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_in_place_squeeze_preserves_the_shape_of_aliases():
    x = lamina.ones(3)
    alias = x.detach()
    x.unsqueeze_(0).mul_(2)
    assert (x.tolist(), alias.tolist(), x.squeeze_().shape) == ([[2, 2, 2]], [2, 2, 2], (3,))


def add_to_row(buffer, i, row):
    buffer[i] += row


@pytest.mark.parametrize(
    "write",
    [
        lambda buffer, i, row: buffer.__setitem__(i, row),
        lambda buffer, i, row: buffer.__setitem__((i, None), row),
        lambda buffer, i, row: buffer.__setitem__(lamina.tensor([i]), row),
        lambda buffer, i, row: buffer[i].__setitem__(slice(0, 3), row),
        lambda buffer, i, row: buffer[i].copy_(row),
        add_to_row,
    ],
)
def test_filling_row_by_row_copies_the_tensor_at_most_once(write):
    buffer, blocks = lamina.zeros(6, 3), []
    for i in range(6):
        write(buffer, i, lamina.ones(3) * i)
        blocks.append(buffer._node.value.block)
    assert len(set(map(id, blocks))) == 1
    assert buffer.tolist() == [[i] * 3 for i in range(6)]


def test_deepcopy_preserves_aliasing_types_and_gradients():
    weight = nn.Parameter(lamina.ones(2))
    (weight * 3).sum().backward()
    duplicate, alias = copy.deepcopy([weight, weight.detach()])
    alias.zero_()
    assert (type(duplicate), duplicate.requires_grad, duplicate.tolist(), duplicate.grad.tolist()) == (
        nn.Parameter,
        True,
        [0, 0],
        [3, 3],
    )
    assert weight.tolist() == [1, 1]
    restored = pickle.loads(pickle.dumps(weight))
    assert (type(restored), restored.requires_grad, restored.tolist()) == (nn.Parameter, True, [1, 1])
