"""Checkpointing, samples of images and masks, and the small modules that PyTorch programs import."""

import numpy as np
import pytest

import lamina
from lamina import datasets, nn, transforms
from lamina.backends.cpu.plan import CpuPlan
from lamina.core import scheduler
from lamina.errors import SettingsError, ShapeError, UnsupportedError
from lamina.nn import functional as F
from lamina.tv_tensors import Image, Mask
from lamina.utils.checkpoint import checkpoint, checkpoint_sequential
from lamina.utils.tensorboard import SummaryWriter


@pytest.mark.parametrize("reads_loss_first", [False, True])
def test_checkpointing_saves_memory_and_keeps_gradients_masks_and_statistics(reads_loss_first):
    def run_step(segment_count):
        lamina.manual_seed(0)
        layers = [x for _ in range(12) for x in (nn.Conv2d(8, 8, 1), nn.Tanh())]
        network = nn.Sequential(nn.BatchNorm2d(8), nn.Dropout(), *layers)
        images, byte_counts = lamina.randn(4, 8, 64, 64), []

        def compile_plan(program):
            plan = CpuPlan(program)
            byte_counts.append(plan.arena_bytes + sum(4 * node.size for node in program.outputs))
            return plan

        with scheduler.use_backend(compile_plan):
            loss = checkpoint_sequential(network, segment_count, images).square().sum()
            if reads_loss_first:
                loss.item()
            loss.backward()
        return [x.grad.numpy() for x in network.parameters()] + [network[0].running_var.numpy()], max(byte_counts)

    (expected, full_bytes), (actual, reduced_bytes) = run_step(1), run_step(4)
    assert reduced_bytes < 0.75 * full_bytes
    for values, reference in zip(actual, expected, strict=True):
        np.testing.assert_allclose(values, reference, rtol=0, atol=1e-4 * np.abs(reference).max())


def test_checkpoints_nest_and_support_second_derivatives():
    x = lamina.tensor([0.5], requires_grad=True)
    y = checkpoint(lambda x: {"y": checkpoint(lamina.sin, x * 2).square()}, x, use_reentrant=False)["y"]
    assert lamina.autograd.grad(y, x, retain_graph=True)[0].item() == pytest.approx(2 * np.sin(2))
    (first,) = lamina.autograd.grad(y, x, create_graph=True)
    assert lamina.autograd.grad(first, x)[0].item() == pytest.approx(8 * np.cos(2), rel=1e-5)


@pytest.mark.parametrize("batch_shape", [(), (2,)])
def test_an_image_and_its_mask_get_the_same_random_geometry(batch_shape):
    labels = lamina.randint(1, 200, (*batch_shape, 10, 12)).byte()
    nearest = transforms.InterpolationMode.NEAREST
    transform = transforms.Compose([
        transforms.RandomHorizontalFlip(),
        transforms.RandomApply([transforms.RandomAffine(30, (0.2, 0.2))]),
        transforms.RandomCrop(9, padding=2),
        transforms.RandomResizedCrop(7, interpolation=nearest),
        transforms.ToDtype(lamina.float32),
    ])  # fmt: skip
    for _ in range(8):
        sample = transform({"image": Image(labels.unsqueeze(-3)), "mask": Mask(labels), "label": lamina.tensor(3)})
        assert sample["image"].squeeze(-3).tolist() == sample["mask"].tolist()
        assert (sample["mask"].dtype, sample["image"].dtype, sample["label"].item()) == (np.uint8, np.float32, 3)


def test_invalid_samples_raise():
    image, mask = lamina.zeros(3, 8, 8).byte(), Mask(lamina.zeros(4, 4))
    with pytest.raises(ShapeError, match="of one size"):
        transforms.RandomCrop(2)(image, mask)
    with pytest.raises(UnsupportedError, match="masks"):
        transforms.RandAugment()(image, mask)
    with pytest.raises(SettingsError, match="no dtype for Mask"):
        transforms.ToDtype({lamina.Tensor: lamina.float32})(image, mask)


def test_grid_sample_reads_nothing_outside_the_image():
    image = lamina.tensor([[[[np.nan, 1.0], [2.0, 3.0]]]])
    grid = lamina.tensor([[[[5.0, 5.0], [np.inf, 0.0], [1e30, -1e30], [1.0, 1.0]]]])
    assert F.grid_sample(image, grid, align_corners=True).flatten().tolist() == [0, 0, 0, 3]
    with pytest.raises(ShapeError, match="grid_sample expects"):
        F.grid_sample(image, grid[0])


def test_erfinv_inverts_erf_up_to_its_poles():
    x = lamina.tensor([-3.5, -0.1, 0.0, 2.0], dtype=lamina.float64)
    np.testing.assert_allclose(x.erf().erfinv_().numpy(), x.numpy(), atol=1e-9)
    np.testing.assert_array_equal(lamina.tensor([-1.0, 1.0, 2.0]).erfinv().numpy(), [-np.inf, np.inf, np.nan])


def test_a_wrapper_delegates_through_getattr():
    class Wrapper(nn.Module):
        def __getattr__(self, name):
            try:
                return super().__getattr__(name)
            except AttributeError:
                return getattr(super().__getattr__("layer"), name)

    wrapper = Wrapper()
    wrapper.layer = nn.Linear(2, 3)
    assert wrapper.out_features == 3 and not hasattr(wrapper, "absent")


def test_annotations_return_their_target_and_torchscript_raises():
    jit = lamina.jit
    for decorate in jit.script, jit.unused, jit.ignore, jit.ignore(drop=True), lamina.fx.wrap:
        assert decorate(len) is len
    for function in jit.trace, jit.save, lamina.multiprocessing.spawn:
        with pytest.raises(UnsupportedError):
            function(len)
    assert lamina.multiprocessing.cpu_count() > 0


def test_cifar100_has_the_fine_labels(tmp_path):
    (tmp_path / "cifar-100-binary").mkdir()
    (tmp_path / "cifar-100-binary/test.bin").write_bytes(bytes([4, 99]) + bytes([1] * 1024 + [2] * 2048))
    dataset = datasets.CIFAR100(tmp_path, train=False)
    assert (dataset[0][0].getpixel((0, 0)), dataset[0][1], len(dataset.classes)) == ((1, 2, 2), 99, 100)


def test_the_summary_writer_stores_tensors(tmp_path):
    events = pytest.importorskip("tensorboardX.proto.event_pb2")
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("loss", lamina.tensor(0.5, requires_grad=True) * 3, global_step=7)
        writer.add_image("image", lamina.rand(3, 4, 6))
        writer.add_histogram("weights", lamina.arange(10.0))
    data, records = next(tmp_path.iterdir()).read_bytes(), []
    while data:  # a length and its checksum, then the event and its checksum
        end = 12 + int.from_bytes(data[:8], "little")
        records.append(events.Event.FromString(data[12:end]))
        data = data[end + 4 :]
    loss, image, histogram = (record.summary.value[0] for record in records[1:])
    assert (records[1].step, loss.simple_value, image.image.width, histogram.histo.sum) == (7, 1.5, 6, 45)
