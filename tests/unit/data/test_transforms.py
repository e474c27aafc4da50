import numpy as np
import pytest
from image_files import make_random_pixels
from PIL import Image, ImageEnhance, ImageOps

import lamina
from lamina import transforms as T
from lamina.errors import DataError, SettingsError, ShapeError, UnsupportedError
from lamina.transforms import functional as F
from lamina.transforms import v2
from lamina.transforms.base import ImageBatch
from lamina.utils import make_grid, save_image

PIXELS = make_random_pixels(0, (12, 17, 3))
IMAGE = Image.fromarray(PIXELS)
BILINEAR = T.InterpolationMode.BILINEAR
RANDOM = [
    T.RandomCrop(14, padding=1, pad_if_needed=True, padding_mode="reflect"),
    T.RandomResizedCrop(8),
    T.RandomHorizontalFlip(),
    T.RandomVerticalFlip(),
    T.RandomRotation(30, BILINEAR),
    T.RandomAffine(10, (0.1, 0.2), (0.8, 1.2), (0, 10, 0, 10), fill=0),
    T.ColorJitter(0.4, 0.4, 0.4, 0.1),
    T.RandomGrayscale(0.5),
    T.RandomInvert(),
    T.GaussianBlur((3, 5)),
    T.RandomErasing(),
    T.RandomApply([T.Grayscale(3)]),
    T.RandomChoice([T.Grayscale(3), T.Lambda(F.hflip)]),
]


@pytest.mark.parametrize(
    ("transform", "expected", "tolerance"),
    [
        (T.Resize(6), IMAGE.resize((8, 6), Image.Resampling.BILINEAR), 1),
        (T.Resize((5, 20), Image.Resampling.LANCZOS), IMAGE.resize((20, 5), Image.Resampling.LANCZOS), 20),
        (T.Resize(6, max_size=7), IMAGE.resize((7, 5), Image.Resampling.BILINEAR), 1),
        (T.CenterCrop(6), IMAGE.crop((6, 3, 12, 9)), 0),
        (T.CenterCrop((15, 8)), IMAGE.crop((4, -1, 12, 14)), 0),
        (T.Pad((1, 2, 3, 4)), ImageOps.expand(IMAGE, (1, 2, 3, 4)), 0),
        (lambda image: F.crop(image, 2, -1, 5, 7), IMAGE.crop((-1, 2, 6, 7)), 0),
        (F.hflip, ImageOps.mirror(IMAGE), 0),
        (F.vflip, ImageOps.flip(IMAGE), 0),
        (lambda image: F.rotate(image, 33), IMAGE.rotate(33), 0),
        (T.RandomAffine((33, 33)), IMAGE.rotate(-33), 0),
        (T.Grayscale(), IMAGE.convert("L"), 1),
        (T.RandomInvert(1), ImageOps.invert(IMAGE), 0),
        (lambda image: F.adjust_brightness(image, 1.3), ImageEnhance.Brightness(IMAGE).enhance(1.3), 1),
        (lambda image: F.adjust_contrast(image, 0.6), ImageEnhance.Contrast(IMAGE).enhance(0.6), 2),
        (lambda image: F.adjust_saturation(image, 1.5), ImageEnhance.Color(IMAGE).enhance(1.5), 2),
    ],
    ids=range(16),
)
def test_images_and_tensors_agree_with_pillow(transform, expected, tolerance):
    actual = transform(IMAGE)
    assert (actual.mode, actual.size) == (expected.mode, expected.size)
    np.testing.assert_allclose(np.asarray(actual, float), np.asarray(expected, float), atol=tolerance)
    actual = transform(F.to_tensor(IMAGE)).numpy().clip(0, 1)
    np.testing.assert_allclose(actual, F.to_tensor(expected).numpy(), atol=(tolerance + 0.01) / 255)


def test_bilinear_rotation_has_a_hard_edge_in_pillow_and_a_blended_edge_in_tensors():
    assert F.rotate(IMAGE, 33, BILINEAR, center=(3, 4)) == IMAGE.rotate(33, 2, center=(3, 4))
    rotated = F.rotate(lamina.ones(1, 3, 3), 45, BILINEAR).numpy()
    np.testing.assert_allclose(rotated[0, 0], [2 - 2**0.5, 1, 2 - 2**0.5], atol=1e-6)


@pytest.mark.parametrize("angle", [-120, 17, 45, 90])
def test_batch_rotation_equals_pillow(angle):
    batch = ImageBatch(np.stack([np.asarray(IMAGE).transpose(2, 0, 1)] * 2), "RGB")
    rotated = T.RandomRotation((angle, angle), fill=(1, 2, 3)).apply_to_batch(batch, np.random.default_rng(0))
    np.testing.assert_array_equal(rotated.pixels[1].transpose(1, 2, 0), IMAGE.rotate(angle, fillcolor=(1, 2, 3)))


@pytest.mark.parametrize("transform", RANDOM, ids=lambda transform: type(transform).__name__)
def test_random_transforms_vary_and_follow_the_seed(transform):
    def sample_outputs(image):
        lamina.manual_seed(0)
        return [np.asarray(transform(image)).tobytes() for _ in range(12)]

    image = F.to_tensor(IMAGE)
    for source in (IMAGE, image):
        assert sample_outputs(source) == sample_outputs(source) and len(set(sample_outputs(source))) > 1
    np.testing.assert_array_equal(image.numpy(), F.to_tensor(IMAGE).numpy())
    first, second = transform(lamina.stack([image, image])).numpy()
    np.testing.assert_array_equal(first, second)


def test_to_tensor_and_normalize():
    expected = (PIXELS / 255 - (0.1, 0.2, 0.3)) / 0.5
    normalize = T.Normalize((0.1, 0.2, 0.3), (0.5,))
    for start in ([T.ToTensor()], [v2.ToImage(), v2.ToDtype(lamina.float32, scale=True)], [lambda x: x, F.to_tensor]):
        for image in (IMAGE, PIXELS):
            actual = T.Compose([*start, normalize])(image)
            assert actual.dtype == lamina.float32
            np.testing.assert_allclose(actual.numpy(), expected.transpose(2, 0, 1), atol=1e-6)
    assert T.ToTensor()(IMAGE.convert("L")).shape == (1, 12, 17)


def test_normalize_passes_gradients_and_works_in_place():
    image = lamina.ones(1, 2, 2, requires_grad=True)
    T.Normalize(0.5, 0.25)(image).sum().backward()
    assert image.grad.numpy().tolist() == [[[4, 4], [4, 4]]]
    plain = lamina.ones(1, 1, 1)
    F.normalize(plain, [0.5], [0.25], inplace=True)
    assert plain.item() == 2


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_pillow_round_trip(mode):
    image = IMAGE.convert(mode)
    assert T.ToPILImage()(T.ToTensor()(image)).tobytes() == image.tobytes()
    assert T.Compose([T.ToTensor(), T.ConvertImageDtype(lamina.uint8), T.ToPILImage()])(image) == image


def test_a_palette_survives_a_chain_and_is_never_interpolated():
    mask = IMAGE.quantize(5)
    chain = T.Compose([T.RandomHorizontalFlip(1), T.RandomApply([T.Pad(0), T.Resize((20, 30))], p=1)])
    actual, expected = chain(mask), ImageOps.mirror(mask).resize((30, 20), Image.Resampling.NEAREST)
    assert (actual.mode, actual.convert("RGB").tobytes()) == ("P", expected.convert("RGB").tobytes())
    assert set(np.asarray(F.rotate(mask.point(lambda index: index * 2), 20, BILINEAR)).flat) <= {0, 2, 4, 6, 8}


@pytest.mark.parametrize(("top", "left"), [(50, 60), (-30, -30), (2, 17)])
def test_a_crop_outside_the_image_has_the_requested_size(top, left):
    assert F.crop(IMAGE, top, left, 5, 7).tobytes() == bytes(5 * 7 * 3)


def test_a_subclass_is_not_bypassed():
    class Constant(T.ToTensor):
        def forward(self, image):
            return 7

    assert T.Compose([T.Resize(4), Constant()])(IMAGE) == 7


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: T.Normalize(0.5, 0.5)(IMAGE), DataError),
        (lambda: T.Normalize((0.5,) * 3, (0.5,) * 3)(lamina.ones(1, 4, 4)), ShapeError),
        (lambda: T.ToTensor()(lamina.ones(1, 4, 4)), DataError),
        (lambda: T.RandomCrop(40)(IMAGE), ShapeError),
        (lambda: T.Pad(-9)(IMAGE), ShapeError),
        (lambda: T.RandomInvert(1)(IMAGE.quantize(5)), ShapeError),
        (lambda: F.adjust_brightness(IMAGE, -1), SettingsError),
        (lambda: make_grid(lamina.ones(0, 3, 4, 4)), ShapeError),
        (lambda: T.RandomRotation(-5), SettingsError),
        (lambda: T.RandomRotation(5, expand=True), UnsupportedError),
        (lambda: T.Resize(2, antialias=False)(lamina.ones(1, 4, 4)), UnsupportedError),
        (lambda: T.Resize(2)(lamina.ones(1, 4, 4, requires_grad=True)), UnsupportedError),
    ],
)
def test_invalid_arguments_raise(call, error):
    with pytest.raises(error):
        call()


def test_grids(tmp_path):
    images = lamina.arange(3.0).reshape(3, 1, 1, 1)
    expected = [[9] * 5, [9, 0, 9, 1, 9], [9] * 5, [9, 2, 9, 9, 9], [9] * 5]
    assert make_grid(images, nrow=2, padding=1, pad_value=9).numpy().tolist() == [expected] * 3
    save_image(images, tmp_path / "grid.png", padding=0, normalize=True)
    assert lamina.read_image(tmp_path / "grid.png")[0, :, 0].tolist() == [0, 128, 255]
