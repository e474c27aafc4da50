"""Memory that tensors share with NumPy arrays and with their views."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest

import lamina
from lamina import nn, optim
from lamina.core import scheduler
from lamina.errors import ShapeError

IMPORTERS = [lamina.from_numpy, lamina.as_tensor, lamina.Tensor, lamina.FloatTensor]
EXPORTERS = [lambda x: x.numpy(), np.asarray, lambda x: x.detach().cpu().numpy(), lambda x: np.asarray(x, copy=False)]


def assert_writes_reach_both(tensor, array):
    array[0] = 5
    assert (tensor * 2).tolist() == [10, 2, 4]
    tensor.add_(1)
    assert array.tolist() == [6, 2, 3]
    tensor[1:].zero_()
    tensor[[2]] = 7
    assert array.tolist() == [6, 0, 7]


@pytest.mark.parametrize("import_array", IMPORTERS)
def test_imported_array_is_shared(import_array):
    array = np.arange(3, dtype=np.float32)
    assert_writes_reach_both(import_array(array), array)


@pytest.mark.parametrize("export_array", EXPORTERS)
def test_exported_array_is_shared(export_array):
    tensor = lamina.arange(3.0) * 1
    assert_writes_reach_both(tensor, export_array(tensor))


def test_conversions_and_copies_are_not_shared():
    array = np.ones(3, np.float32)
    tensor = lamina.from_numpy(array)
    copies = [lamina.tensor(array), lamina.as_tensor(array, lamina.double), tensor.clone(), copy.deepcopy(tensor)]
    copies += [pickle.loads(pickle.dumps(tensor)), np.array(tensor), np.asarray(tensor, float), tensor[[0, 1, 2]]]
    array[:] = 0
    assert [values.tolist() for values in copies] == [[1, 1, 1]] * len(copies)


def test_recorded_ops_and_gradients_see_the_values_before_a_write():
    buffer, weight = np.zeros(2, np.float32), lamina.ones(2, requires_grad=True)
    batch, losses = lamina.from_numpy(buffer), []
    for value in (1, 2, 3):
        buffer[:] = value
        losses.append((batch * weight).sum() + (batch[:1] * weight[:1]).sum())
    buffer[:] = 100
    sum(losses).backward()
    assert [loss.item() for loss in losses] == [3, 6, 9]
    assert weight.grad.tolist() == [12, 6]


def test_export_leaves_clones_and_pending_ops_unchanged():
    tensor = lamina.tensor([[1.0, 2.0], [3.0, 4.0]])
    clone, doubled = tensor.clone(), tensor * 2
    tensor[0].numpy()[:] = 0
    assert (tensor.sum().item(), clone.sum().item(), doubled.sum().item()) == (7, 10, 20)


def test_views_taken_before_and_after_an_export_are_shared():
    tensor = lamina.zeros(2, 3)
    earlier = tensor.t()
    column = tensor[:, 1].numpy()
    later = tensor.view(-1)
    column[:] = [1, 2]
    assert (earlier + 0).tolist() == [[0, 0], [1, 2], [0, 0]]
    earlier.mul_(3)
    assert column.tolist() == [3, 6]
    column[0] = 9
    del column
    assert (tensor + 0).sum().item() == (later + 0).sum().item() == (earlier + 0).sum().item() == 15


@pytest.mark.parametrize("derive_array", [lambda array: array[1:], lambda array: memoryview(array)[1:]])
def test_sharing_lasts_while_any_view_of_the_array_exists(derive_array):
    tensor = lamina.zeros(3)
    remaining = derive_array(tensor.numpy())
    tensor.add_(1)
    remaining[0] = 5
    assert (tensor + 0).tolist() == [1, 5, 1]


def test_two_tensors_over_one_array_share_their_writes():
    first = lamina.zeros(4)
    second = lamina.from_numpy(first.numpy()[::-2])
    second += 1
    first *= 3
    assert (first.tolist(), (second + 0).tolist()) == ([0, 3, 0, 3], [3, 3])


def test_sign_of_zero_counts_as_a_write():
    array = np.zeros(1, np.float32)
    tensor = lamina.from_numpy(array)
    assert (1 / tensor).item() == np.inf
    array[0] = -0.0
    assert (1 / tensor).item() == -np.inf


def test_memory_map_and_foreign_byte_order_are_shared(tmp_path):
    array = np.memmap(tmp_path / "values", ">f4", "w+", shape=3)
    array[:] = [0, 1, 2]
    assert_writes_reach_both(lamina.from_numpy(array), array)


def test_read_only_array_is_never_written():
    array = np.frombuffer(bytes(8), np.float32)
    whole, part = lamina.from_numpy(array), lamina.from_numpy(array)
    whole += 1
    part[0] = 2
    assert (whole.tolist(), part.tolist(), array.tolist()) == ([1, 1], [2, 0], [0, 0])


def test_array_that_cannot_be_shared_is_read_only():
    with pytest.raises(ValueError, match="read-only"):
        lamina.zeros(2, 3).t().view(-1).numpy()[0] = 1


def test_write_to_weights_replaces_their_packed_filters():
    layer, images = nn.Conv2d(16, 16, 3, bias=False), lamina.ones(1, 16, 8, 8)
    weights = layer.weight.detach().numpy()
    with lamina.no_grad():
        for value in (1, 2):
            weights[:] = value
            np.testing.assert_allclose(layer(images).numpy(), 144 * value, rtol=1e-5)
        storage = layer.weight._node.value
        layer(images).numpy()
    assert layer.weight._node.value is storage


def test_optimizer_updates_shared_weights_in_one_run(monkeypatch):
    parameters = [nn.Parameter(lamina.ones(128, 128)) for _ in range(3)]  # large enough to be donated
    arrays, optimizer = [parameter.detach().numpy() for parameter in parameters], optim.SGD(parameters, 0.25)
    programs, get_plan = [], scheduler.get_or_compile_plan
    monkeypatch.setattr(scheduler, "get_or_compile_plan", lambda *args: programs.append(args[0].key) or get_plan(*args))
    for expected in (0.5, 0.25):
        optimizer.zero_grad()
        sum(parameter.square().sum() for parameter in parameters).backward()
        optimizer.step()
        np.testing.assert_array_equal(arrays, expected)
    assert len(programs) == 2


def test_tensor_is_lazy_again_once_its_array_is_gone():
    for tensor in (lamina.from_numpy(np.ones((2, 3), np.float32)[0]), lamina.ones(3)):
        tensor.numpy()[0] = 2
        tensor.mul_(2)
        assert tensor._meta.value is None
        assert tensor.tolist() == [4, 2, 2]


def test_indexing_a_shared_data_set_does_not_copy_it():
    array = np.zeros((4096, 1024), np.float32)
    owned = lamina.tensor(array)
    tracemalloc.start()
    try:
        exported, data = owned[3].numpy(), lamina.from_numpy(array).float().to("cpu")
        data[5] = 1
        data[[6, 7]] += 2
        batches = [
            data[5],
            data.view(-1, 32, 32)[4:8],
            data[lamina.tensor([5, 6])],
            data.index_select(0, lamina.tensor([7])),
        ]
        batches = [batch.clone() for batch in batches]
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < array.nbytes / 8
    assert [batch.sum().item() / 1024 for batch in batches] == [1, 5, 3, 2]
    exported[:] = 1
    assert owned.sum().item() == 1024


def test_unfold_is_a_view():
    tensor = lamina.arange(7.0)
    windows = tensor.unfold(0, 2, 3)
    windows.mul_(10)
    assert tensor.tolist() == [0, 10, 2, 30, 40, 5, 6]
    tensor += 1
    assert windows.tolist() == [[1, 11], [31, 41]]
    windows.numpy()[1] = 0
    assert tensor.tolist() == [1, 11, 3, 0, 0, 6, 7]


def test_overlapping_windows_accept_only_unambiguous_writes():
    tensor = lamina.arange(6.0)
    windows = tensor.unfold(0, 3, 2)
    windows[1].add_(10)
    assert windows.tolist() == [[0, 1, 12], [12, 13, 14]]
    with pytest.raises(ShapeError, match="overlap"):
        windows.add_(1)
    windows.zero_()
    assert tensor.tolist() == [0, 0, 0, 0, 0, 5]


def test_data_assignment_separates_earlier_views():
    tensor = lamina.ones(2, 2)
    transposed, row = tensor.t(), tensor[0]
    tensor.data = tensor.data + 1
    transposed.mul_(5)
    assert (tensor.sum().item(), row.tolist()) == (8, [5, 5])
    tensor[0] = row
    assert tensor.tolist() == [[5, 5], [2, 2]]


def test_failed_step_leaves_shared_weights_unchanged_and_shared(monkeypatch):
    def fail_to_compile(program, device):
        raise MemoryError

    weight = nn.Parameter(lamina.ones(2))
    array, optimizer = weight.detach().numpy(), optim.SGD([weight], 0.25)
    weight.square().sum().backward()
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(scheduler, "get_or_compile_plan", fail_to_compile)
        optimizer.step()
    assert array.tolist() == weight.tolist() == [1, 1]
    array[0] = 3
    assert (weight * 1).tolist() == [3, 1]
