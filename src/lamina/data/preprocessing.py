"""The conversion of any image to a network's input. It is stored with the model."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from lamina.concurrency import map_in_threads
from lamina.data.dataset_stats import survey
from lamina.data.decoding import decode_image, describe_source, is_encoded, is_within_value_limit, report_memory_error
from lamina.data.image_ops import (
    DecodedImage,
    Size,
    compute_center_crop_box,
    convert_channels,
    cut_tile,
    get_image_size,
    resize_image,
    to_array,
    to_size_tuple,
)
from lamina.data.intensity import Window, apply_window, check_within_window, convert_to_uint8
from lamina.data.limits import MAX_CHANNELS, MAX_DOWNSCALE, MAX_SIDE, MAX_VALUE
from lamina.data.polarity import Background, detect_background, match_background
from lamina.data.samples import Array, ImageLike, Samples
from lamina.errors import SettingsError


@dataclass(frozen=True)
class Preprocessing:
    """Decode, convert the channels, resize, scale to 0-1, subtract `mean`, divide by `std`."""

    size: Size
    """Height and width."""
    channels: int = 3
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    """On the 0 to 1 scale; one value, or one for each channel."""
    fit: Literal["crop", "pad", "stretch", "tile"] = "crop"
    """For an image of another aspect ratio: crop the center, pad with black, or distort it.

    `tile`, for segmentation, keeps the image's scale and covers it with tiles of `size`.
    """
    crop_fraction: float = 1.0
    """With `crop`, the image is resized to cover `size / crop_fraction` before the center crop."""
    interpolation: Literal["nearest", "bilinear", "bicubic"] = "bilinear"
    window: tuple[float, float] | None = None
    """The values of 16-bit and float images that become 0 and 1. With one, no precision is lost."""
    background: Background | None = None
    """With `black`, dark line art on a plain light background is inverted; `white` is the reverse."""
    downscale: int = 1
    """With `tile`, the factor by which an image is reduced before it is cut."""

    def __post_init__(self) -> None:
        try:
            numbers = {name: tuple(map(float, np.ravel(getattr(self, name)))) for name in ("mean", "std")}
            window = None if self.window is None else tuple(map(float, self.window))
            for name, value in {**numbers, "window": window, "size": validate_size(self.size)}.items():
                object.__setattr__(self, name, value)
            message = self._find_error()
        except (TypeError, ValueError, OverflowError) as error:
            message = str(error).rstrip(".")
        if message:
            raise SettingsError(f"The preprocessing is invalid: {message}.")

    def _find_error(self) -> str | None:
        if type(self.channels) is not int or not 1 <= self.channels <= MAX_CHANNELS:
            return f"channels must be an integer from 1 to {MAX_CHANNELS}"
        if not {len(self.mean), len(self.std)} <= {1, self.channels}:
            return f"mean and std need one value, or one for each of the {self.channels} channels"
        if not is_within_value_limit(np.array(self.mean + self.std)) or min(self.std) < 1 / MAX_VALUE:
            return "mean and std must be finite, and std above 0"
        if not all(map(math.isfinite, self.window or ())):
            return "window must be finite"
        if self.fit not in ("crop", "pad", "stretch", "tile"):
            return "fit must be crop, pad or stretch, or tile for segmentation"
        if type(self.downscale) is not int or not 1 <= self.downscale <= (MAX_DOWNSCALE if self.fit == "tile" else 1):
            return f"downscale must be an integer from 1 to {MAX_DOWNSCALE}, and is only for segmentation"
        if self.interpolation not in ("nearest", "bilinear", "bicubic"):
            return "interpolation must be nearest, bilinear or bicubic"
        if not 0.1 <= self.crop_fraction <= 1:
            return "crop_fraction must be from 0.1 to 1"
        if self.window is not None and not (len(self.window) == 2 and self.window[0] < self.window[1]):
            return "window must be a low value and a higher one"
        if self.background not in ((None, "black", "white") if self.channels == 1 else (None,)):
            return "background must be black or white, and is only for gray images"
        return None

    @classmethod
    def for_samples(cls, samples: Samples, **chosen: Any) -> Self:
        """Takes any fields by name (`size` may be one number; None is ignored) and measures the others."""
        stats = survey(samples)
        provided = {name: value for name, value in chosen.items() if value is not None}
        if "window" in provided and not stats.deep:
            raise SettingsError("window applies to 16-bit and float images, and these have 8 bits. Leave it out.")
        initial = cls(**{"size": stats.size, "channels": stats.channels, "window": stats.window, **provided})
        if "mean" in provided and "std" in provided:
            return initial
        subset = samples.take(np.random.default_rng(0).permutation(len(samples))[:256])

        def compute_moments(index: int) -> Array:
            pixels = initial.pixels(subset.image(index))
            values = pixels.transpose(2, 0, 1).astype(np.float64, order="C") / initial.white
            return np.array([values.mean(axis=(1, 2)), np.square(values).mean(axis=(1, 2))])

        mean, square = np.mean(list(map_in_threads(compute_moments, len(subset))), axis=0)
        std = np.sqrt(np.maximum(square - mean**2, 0))
        # A bright feature can leave all other pixels in a tiny fraction of the window.
        decimals, min_std = (12, 1e-7) if initial.window else (6, 1e-4)
        measured: dict[str, Any] = {
            "mean": mean.round(decimals),
            "std": np.where(std < min_std, 1, std.round(decimals)),
        }
        if initial.channels == 1 and initial.fit in ("crop", "stretch") and initial.window in (None, (0, 1), (0, 255)):
            measured["background"] = initial._detect_background(subset, samples)
        return replace(initial, **{name: value for name, value in measured.items() if name not in provided})

    def _detect_background(self, subset: Samples, samples: Samples) -> Background | None:
        """Includes an image of every class, however rare, since the background may be what defines a class."""
        first_per_class = samples.take(np.unique(samples.labels, return_index=True)[1])
        images = [group.image(index) for group in (subset, first_per_class) for index in range(len(group))]
        small = replace(self, size=(min(self.size[0], 64), min(self.size[1], 64)))
        pixels = np.stack(list(map_in_threads(lambda index: small.pixels(images[index])[..., 0], len(images))))
        return detect_background(pixels / np.float32(self.white))

    def with_overrides(self, *, invert: bool = True, window: Window | None = None) -> Self:
        """A copy that never inverts if `invert` is False, and that scales by `window` if one is given."""
        background = self.background if invert else None
        if window is None and background == self.background:
            return self
        return replace(self, background=background, window=self.window if window is None else window)

    @property
    def white(self) -> float:
        """The maximum value in `pixels`."""
        return 1.0 if self.window else 255.0

    def __call__(self, image: ImageLike) -> Array:
        """float32 channels x height x width. Safe in threads; raises DataError for an unreadable image."""
        return self.prepare_input(image)[0]

    def prepare_input(self, image: ImageLike) -> tuple[Array, bool]:
        """Returns the network's input, and whether the image was inverted. Refuses an image far outside `window`."""
        with report_memory_error(image):
            fitted = self.fitted(self.read_checked(image))
        pixels = self.with_background(fitted)
        return self.normalize(pixels[None])[0], pixels is not fitted

    def read_checked(self, image: ImageLike) -> DecodedImage:
        """Like `picture`, but refuses an image far outside `window`."""
        with report_memory_error(image):
            decoded = self._decode_image(image)
            if self.window:
                check_within_window(decoded, self.window, describe_source(image))
            return self._convert_image(decoded, image)

    def pixels(self, image: ImageLike) -> Array:
        """Decoded and resized but not normalized: height x width x channels, uint8 (float32 0 to 1 with a window)."""
        return self.with_background(self.fitted(self.picture(image)))

    def with_background(self, pixels: Array) -> Array:
        """A result of `fitted`, or a batch of them, on the model's background: `pixels` itself if none is inverted."""
        if not self.background:
            return pixels
        original = pixels[..., 0] / np.float32(self.white)
        values = match_background(original, self.background)
        if values is original:
            return pixels
        return values[..., None] if self.window else np.asarray(np.rint(values[..., None] * 255), np.uint8)

    def picture(self, image: ImageLike) -> DecodedImage:
        """Decoded to the model's depth and channels, with the image's own shape."""
        with report_memory_error(image):
            return self._convert_image(self._decode_image(image), image)

    def _decode_image(self, image: ImageLike) -> DecodedImage:
        if self.fit == "tile":
            return decode_image(image)
        # From twice the final size, a JPEG's fast reduced decoding is close to a full one.
        return decode_image(image, 2 * math.ceil(max(self.size) / self.crop_fraction))

    def _convert_image(self, decoded: DecodedImage, source: ImageLike) -> DecodedImage:
        name = describe_source(source)
        if self.window:
            return convert_channels(apply_window(decoded, self.window, name), self.channels, name)
        return convert_channels(convert_to_uint8(decoded, name, is_file=is_encoded(source)), self.channels, name)

    def compute_reduced_size(self, size: Size) -> Size:
        """Divides an image's `size` by `downscale`, rounding up."""
        return math.ceil(size[0] / self.downscale), math.ceil(size[1] / self.downscale)

    def reduce_image(self, picture: DecodedImage) -> Array:
        """Applies `downscale` to a result of `picture`."""
        return to_array(resize_image(picture, self.compute_reduced_size(get_image_size(picture)), self.interpolation))

    def fitted(self, picture: DecodedImage) -> Array:
        """Resizes a result of `picture` to `size`, as `fit` specifies. With `tile`, returns the central tile."""
        if self.fit == "tile":
            pixels = self.reduce_image(picture)
            top, left = np.maximum(np.subtract(pixels.shape[:2], self.size) // 2, 0)
            return cut_tile(pixels, top, left, self.size)
        source = get_image_size(picture)
        if self.fit != "pad":
            box = compute_center_crop_box(source, self.size, self.crop_fraction) if self.fit == "crop" else None
            return to_array(resize_image(picture, self.size, self.interpolation, box))
        scale = min(self.size[0] / source[0], self.size[1] / source[1])
        height, width = (max(1, round(side * scale)) for side in source)
        top, left = (self.size[0] - height) // 2, (self.size[1] - width) // 2
        inner = to_array(resize_image(picture, (height, width), self.interpolation))
        padded = np.zeros((*self.size, inner.shape[2]), inner.dtype)
        padded[top : top + height, left : left + width] = inner
        return padded

    def normalize(self, pixels: Array | Sequence[Array]) -> Array:
        """A batch of `pixels` as float32 NCHW."""
        planar = np.asarray(pixels).transpose(0, 3, 1, 2)
        inputs = np.empty(planar.shape, np.float32)
        self.normalize_into(inputs, planar)
        return inputs

    def normalize_into(self, inputs: Array, planar: Array) -> None:
        """Normalizes the NCHW pixels `planar` into `inputs`."""
        inputs[...] = planar
        mean, std = np.reshape(self.mean, (-1, 1, 1)), np.reshape(self.std, (-1, 1, 1))
        inputs -= (mean * self.white).astype(np.float32)
        inputs *= (1 / (std * self.white)).astype(np.float32)

    def to_picture(self, inputs: Array) -> Array:
        """Denormalizes (N)CHW `inputs` to uint8 (N)HW x RGB, for display. Channels that are not RGB are averaged."""
        values = np.moveaxis(np.asarray(inputs), -3, -1) * self.std + self.mean
        if self.channels != 3:
            values = values.mean(axis=-1, keepdims=True).repeat(3, axis=-1)
        return np.asarray(np.rint(values.clip(0, 1) * 255), np.uint8, order="C")

    def to_dict(self) -> dict[str, Any]:
        """The fields, ready for JSON."""
        fields = {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(self).items()}
        if self.fit != "tile":
            del fields["downscale"]  # earlier releases refuse a file with a field that they do not know
        return fields

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        """Raises SettingsError for anything malformed or past the limits."""
        try:
            return cls(**fields)
        except TypeError as error:
            raise SettingsError(f"The preprocessing has missing or unknown fields: {error}.") from error


def validate_size(size: Any) -> Size:
    """Returns the height and width of a network's input, from one integer or two."""
    sides = to_size_tuple(size)
    if len(sides) != 2 or not all(isinstance(side, int | np.integer) and 1 <= side <= MAX_SIDE for side in sides):
        raise SettingsError(f"the size must be one or two integers from 1 to {MAX_SIDE}, not {size!r:.60}.")
    return int(sides[0]), int(sides[1])
