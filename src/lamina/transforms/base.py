"""The transform base classes, their composition, and the batch type that they operate on.

Every transform operates on a NumPy batch. One image is a batch of one, and a chain converts only at its ends.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from lamina import tv_tensors
from lamina.core import Tensor, is_grad_enabled, tensor
from lamina.data.image_ops import to_array, to_pillow
from lamina.data.samples import Array
from lamina.errors import DataError, SettingsError, ShapeError, UnsupportedError
from lamina.transforms.samples import get_option_for_type, is_sample, map_leaves, select_images
from lamina.utils.numpy_interop import make_rng, view_as_numpy

Random = np.random.Generator
_UNUSED_RNG = np.random.default_rng(0)
TENSOR, ARRAY = "tensor", "array"
# The source types whose values are intensities. The others may hold palette indices, alpha or hue.
INTENSITY_TYPES = (TENSOR, ARRAY, "L", "RGB", "I", "I;16", "F")


class ImageBatch(NamedTuple):
    """The images that transforms operate on. No transform writes to `pixels`."""

    pixels: Array
    """NCHW."""
    source_type: str
    """TENSOR, ARRAY (height x width x channels), or a Pillow mode."""

    @property
    def max_value(self) -> float:
        return float(np.iinfo(self.pixels.dtype).max) if self.pixels.dtype.kind in "iu" else 1.0

    def with_pixels(self, pixels: Array) -> ImageBatch:
        """A batch of `pixels`, rounded to this batch's dtype."""
        if pixels.dtype.kind == "f" and self.pixels.dtype.kind != "f":
            pixels = np.rint(pixels)
        return ImageBatch(pixels.astype(self.pixels.dtype, copy=False), self.source_type)


def to_image_batch(image: Any) -> ImageBatch:
    if isinstance(image, ImageBatch):
        return image
    if isinstance(image, Image.Image):
        image = image.convert("L") if image.mode == "1" else image
        return ImageBatch(to_array(image).transpose(2, 0, 1)[None], image.mode)
    if isinstance(image, np.ndarray) and image.ndim in (2, 3):
        return ImageBatch(to_array(image).transpose(2, 0, 1)[None], ARRAY)
    if isinstance(image, Tensor) and image.ndim >= 2:
        pixels = view_as_numpy(image)
        return ImageBatch(pixels.reshape(-1, *(1, *pixels.shape)[-3:]), TENSOR)
    shape = f" of shape {tuple(image.shape)}" if hasattr(image, "shape") else ""
    raise DataError(f"A transform takes a Pillow image, a tensor or an array, not {type(image).__name__}{shape}.")


def from_image_batch(result: ImageBatch | Image.Image, original: Any) -> Any:
    """Converts `result` to its source type, with the axes, device or palette of `original`."""
    if isinstance(result, Image.Image):
        return result
    pixels, source_type = result
    if source_type == TENSOR:
        if not isinstance(original, Tensor):
            return tensor(pixels[0])
        rank = 2 if original.ndim == 2 and pixels.shape[1] == 1 else 3
        return tensor(pixels.reshape(*original.shape[:-3], *pixels.shape[-rank:]), device=original.device)
    if len(pixels) > 1:
        raise ShapeError(f"A Pillow image holds one image, not {len(pixels)}. Transform them one by one.")
    array = np.array(pixels[0].transpose(1, 2, 0), order="C")
    if source_type == ARRAY:
        return array[..., 0] if array.shape[2] == 1 and original.ndim == 2 else array
    if source_type in INTENSITY_TYPES:
        return to_pillow(array)
    image = Image.frombytes(source_type, array.shape[1::-1], array.tobytes())
    if source_type in ("P", "PA"):
        image.putpalette(original.getpalette(None), original.palette.mode)
        image.info = original.info.copy()  # holds the transparent color
    return image


class Transform:
    """Takes a Pillow image, a (..., C, H, W) tensor or an H x W x C array, and returns the same type.

    It also takes several arguments or a container. All images and masks in them get the same random parameters.
    """

    is_random = False
    """Whether it uses random numbers."""
    is_geometric = False
    """Whether it moves pixels, and so applies to masks."""
    inplace = False
    extra_input_types: tuple[type, ...] = ()
    """What counts as an image in a sample, besides Pillow images and tensors."""

    def __call__(self, *inputs: Any) -> Any:
        return self.forward(*inputs)

    def forward(self, *inputs: Any) -> Any:
        image = inputs[0] if len(inputs) == 1 else inputs
        if is_sample(image) or _has_options_by_type(self):
            return _transform_sample(self, image)
        result = _transform_image([self], image)
        return image.copy_(result) if self.inplace and isinstance(image, Tensor) else result

    def specialize_for_input(self, image: Any) -> Transform | None:
        """The transform to apply to one image or mask of a sample, or None to leave it unchanged."""
        if isinstance(image, tv_tensors.Mask) and not self.is_geometric:
            return None
        specialized = copy.copy(self)
        options = vars(specialized)
        if "fill" in options:
            options["fill"] = get_option_for_type(options["fill"], image, 0)
        mode = options.get("interpolation")
        if mode is not None and isinstance(image, tv_tensors.Mask) and not mode.name.startswith("NEAREST"):
            options["interpolation"] = type(mode).NEAREST
        return specialized

    def wrap_result(self, result: Any, image: Any) -> Any:
        """Gives the result for one image or mask of a sample its type."""
        return type(image)(result) if isinstance(image, tv_tensors.TVTensor) and isinstance(result, Tensor) else result

    def apply_to_batch(self, images: ImageBatch, rng: Random) -> ImageBatch:
        """Transforms each image of the batch, with independent random parameters."""
        raise NotImplementedError

    def apply_to_pillow(self, image: Image.Image, rng: Random) -> ImageBatch | Image.Image:
        result = self.apply_to_batch(to_image_batch(image), rng)
        # Only Pillow knows how to resize or convert the other modes, so the next step gets an image again.
        return result if result.source_type in INTENSITY_TYPES else from_image_batch(result, image)

    def apply_with_gradient(self, image: Tensor) -> Tensor:
        raise UnsupportedError(f"{type(self).__name__} is not differentiable. Pass image.detach().")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


def _has_options_by_type(transform: Transform) -> bool:
    return isinstance(getattr(transform, "fill", None), dict) or isinstance(getattr(transform, "dtype", None), dict)


def flatten_transform(transform: Any) -> list[Transform] | None:
    """The steps of `transform`, which can run on whole batches. None if it calls user code."""
    if type(transform) is Compose:
        chains = [flatten_transform(step) for step in transform.transforms]
        return None if None in chains else [step for chain in chains for step in chain or ()]
    if not isinstance(transform, Transform) or type(transform).__call__ is not Transform.__call__:
        return None
    if type(transform).forward not in (Transform.forward, RandomApply.forward) or _has_options_by_type(transform):
        return None
    if isinstance(transform, RandomApply) and flatten_transform(Compose(transform.transforms)) is None:
        return None
    return [transform]


def run_steps(steps: Sequence[Transform], images: ImageBatch | Image.Image, rng: Random) -> ImageBatch | Image.Image:
    for step in steps:
        apply: Callable[..., Any] = step.apply_to_batch if isinstance(images, ImageBatch) else step.apply_to_pillow
        images = apply(images, rng)
    return images


def get_rng(steps: Sequence[Transform]) -> Random:
    """Deterministic steps do not advance the global random state."""
    return make_rng() if any(step.is_random for step in steps) else _UNUSED_RNG


def _transform_sample(transform: Transform, sample: Any) -> Any:
    images = select_images(sample, transform.extra_input_types) if is_sample(sample) else [sample]
    if not images:
        raise DataError(f"{type(transform).__name__} got no Pillow image, tensor or mask in a {type(sample).__name__}.")
    if transform.is_geometric and transform.is_random and not isinstance(transform, RandomTransform):
        sizes = {image.size[::-1] if isinstance(image, Image.Image) else tuple(image.shape[-2:]) for image in images}
        if len(sizes) > 1:
            raise ShapeError(f"{type(transform).__name__} needs images and masks of one size but got {sorted(sizes)}.")
    seed = make_rng().integers(2**63) if transform.is_random else None

    def transform_leaf(leaf: Any) -> Any:
        step = transform.specialize_for_input(leaf) if any(leaf is image for image in images) else None
        return leaf if step is None else transform.wrap_result(_transform_image([step], leaf, seed), leaf)

    return map_leaves(transform_leaf, sample)


def _run_chain(steps: Sequence[Transform], image: Any) -> Any:
    if not is_sample(image):
        return _transform_image(steps, image) if steps else image
    for step in steps:
        image = step(image)
    return image


def _transform_image(steps: Sequence[Transform], image: Any, seed: np.integer | None = None) -> Any:
    """Calls with one `seed` on images of one size sample the same parameters."""
    if isinstance(image, Tensor) and image.requires_grad and is_grad_enabled():
        for step in steps:
            image = step.apply_with_gradient(image)
        return image
    images = image if isinstance(image, Image.Image) else to_image_batch(image)
    rng = get_rng(steps) if seed is None else np.random.default_rng(seed)
    if isinstance(images, ImageBatch) and len(images.pixels) > 1 and rng is not _UNUSED_RNG:
        # torchvision samples one set of parameters for a whole batch of tensors.
        seed = rng.integers(2**63) if seed is None else seed
        batches = [ImageBatch(pixels[None], TENSOR) for pixels in images.pixels]
        results = [to_image_batch(run_steps(steps, batch, np.random.default_rng(seed))) for batch in batches]
        pixels = np.concatenate([result.pixels for result in results])
        return from_image_batch(ImageBatch(pixels, results[0].source_type), image)
    return from_image_batch(run_steps(steps, images, rng), image)


class Compose:
    """Applies transforms, or any functions, in order."""

    def __init__(self, transforms: Sequence[Callable[[Any], Any]]) -> None:
        self.transforms = transforms

    def __call__(self, *inputs: Any) -> Any:
        if len(inputs) != 1:
            for transform in self.transforms:
                inputs = transform(*inputs)
            return inputs
        image, chain = inputs[0], list[Transform]()
        for transform in self.transforms:
            if (steps := flatten_transform(transform)) is None:
                image, chain = transform(_run_chain(chain, image)), []
            else:
                chain += steps
        return _run_chain(chain, image)

    def __repr__(self) -> str:
        return "Compose(" + "".join(f"\n    {transform!r}" for transform in self.transforms) + "\n)"


class Lambda:
    """Applies a function."""

    def __init__(self, lambd: Callable[[Any], Any]) -> None:
        self.lambd = lambd

    def __call__(self, *inputs: Any) -> Any:
        return self.lambd(*inputs) if len(inputs) == 1 else map_leaves(self.lambd, inputs)


class RandomTransform(Transform):
    """A transform that applies to each image with probability `p`."""

    is_random = True

    def __init__(self, p: float = 0.5) -> None:
        if not 0 <= p <= 1:
            raise SettingsError(f"{type(self).__name__} needs a probability from 0 to 1, not {p}.")
        self.p = p

    def apply_to_selected(self, images: ImageBatch, rng: Random) -> ImageBatch:
        raise NotImplementedError

    def apply_to_batch(self, images: ImageBatch, rng: Random) -> ImageBatch:
        mask = rng.random(len(images.pixels)) < self.p
        if mask.all() or not mask.any():
            return self.apply_to_selected(images, rng) if mask.any() else images
        changed = self.apply_to_selected(images._replace(pixels=images.pixels[mask]), rng)
        pixels = images.pixels.copy()
        if (changed.pixels.shape[1:], changed.pixels.dtype) != (pixels.shape[1:], pixels.dtype):
            raise RaggedBatchError
        pixels[mask] = changed.pixels
        return ImageBatch(pixels, images.source_type)


class RaggedBatchError(Exception):
    """Some images of a batch have changed shape or dtype, so they must be transformed one by one."""


class RandomApply(RandomTransform):
    """Applies all the transforms with probability `p`."""

    def __init__(self, transforms: Sequence[Callable[[Any], Any]], p: float = 0.5) -> None:
        super().__init__(p)
        self.transforms = transforms

    def forward(self, *inputs: Any) -> Any:
        return Compose(self.transforms if make_rng().random() < self.p else ())(*inputs)

    def apply_to_pillow(self, image: Image.Image, rng: Random) -> ImageBatch | Image.Image:
        return self._run_transforms(image, rng) if rng.random() < self.p else image

    def apply_to_selected(self, images: ImageBatch, rng: Random) -> ImageBatch:
        return to_image_batch(self._run_transforms(images, rng))

    def _run_transforms(self, images: ImageBatch | Image.Image, rng: Random) -> ImageBatch | Image.Image:
        return run_steps(flatten_transform(Compose(self.transforms)) or (), images, rng)


class RandomChoice:
    """Applies one of the transforms, selected with the weights `p`."""

    def __init__(self, transforms: Sequence[Callable[[Any], Any]], p: Sequence[float] | None = None) -> None:
        self.transforms, self.p = transforms, p

    def __call__(self, *inputs: Any) -> Any:
        probabilities = None if self.p is None else np.divide(self.p, sum(self.p))
        return self.transforms[make_rng().choice(len(self.transforms), p=probabilities)](*inputs)


def as_range(value: float | Sequence[float], name: str, center: float = 0.0) -> tuple[float, float]:
    """(low, high) from a pair, or from one number as `center - value` and `center + value`."""
    bounds = np.ravel(value).tolist()
    bounds = [center - bounds[0], center + bounds[0]] if np.ndim(value) == 0 else bounds
    if len(bounds) != 2 or not bounds[0] <= bounds[1]:
        raise SettingsError(f"{name} must be a number of at least 0, or a low and a high number, not {value!r}.")
    return bounds[0], bounds[1]
