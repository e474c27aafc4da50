"""Reduces a segmenter to one score per class for a predicted region, so that a classifier's attribution applies."""

from typing import Any, NamedTuple

import numpy as np

from lamina.analysis.layer_stats import compute_layer_stats
from lamina.analysis.model_context import ModelContext
from lamina.core import Tensor, tensor
from lamina.data.decoding import read_if_stream
from lamina.data.image_ops import Size, cut_tile, resize_image, to_array
from lamina.data.tiles import list_tile_starts
from lamina.errors import DataError
from lamina.graph import Array
from lamina.nn import Module
from lamina.tasks.segmentation.segmenter import Segmenter, expand_logits

LAYER_PREFIX = "module."


class Region(NamedTuple):
    """The tile of an image that has the most pixels of a class."""

    module: Module
    """Returns each class's mean logit over the pixels of that class. Its layers' names start with `LAYER_PREFIX`."""
    inputs: Tensor
    class_index: int
    size: Size
    """Of the tile without its padding."""
    layer: str | None
    """The requested layer, else the last of the feature maps with the lowest resolution."""


class _RegionMean(Module):
    def __init__(self, module: Module, weights: Array) -> None:
        self.module, self._weights = module, weights

    def forward(self, images: Tensor) -> Tensor:
        return (expand_logits(self.module(images)) * tensor(self._weights, device=images.device)).sum((2, 3))


def select_region(context: ModelContext, image: Any, label: str | int | None, layer: str | None) -> Region:
    """The default class is the largest, other than the first, which is usually the background."""
    segmenter = context.predictor
    assert isinstance(segmenter, Segmenter)
    image, preprocessing = read_if_stream(image), segmenter.preprocessing
    prediction = segmenter.predict(image)
    if isinstance(prediction, list):
        raise DataError("explain takes one image, not a directory or a batch. Name one image.")
    areas = np.array(list(prediction.areas.values()))
    index = 1 + int(areas[1:].argmax()) if areas[1:].any() else 0
    index = index if label is None else context.resolve_class(label, len(areas))
    pixels, (height, width) = preprocessing.reduce_image(preprocessing.picture(image)), preprocessing.size
    mask = to_array(resize_image(prediction.mask[..., None], (len(pixels), pixels.shape[1]), "nearest"))[..., 0]
    is_class = mask == index if (mask == index).any() else np.ones(mask.shape, bool)
    corners = [(y, x) for y in list_tile_starts(len(mask), height) for x in list_tile_starts(mask.shape[1], width)]
    top, left = max(corners, key=lambda corner: is_class[corner[0] :, corner[1] :][:height, :width].sum())
    region, weights = is_class[top:, left:][:height, :width], np.zeros((height, width), np.float32)
    weights[: len(region), : region.shape[1]] = region / region.sum()
    inputs = preprocessing.normalize(cut_tile(pixels, top, left, (height, width))[None])[0]
    stats = compute_layer_stats(context.module, inputs.shape)
    maps = [x for x in stats.layers[:-1] if x.follows_convolution and x.is_map and len(x.output_shape) == 3]
    selected = stats[layer] if layer else min(reversed(maps), key=lambda x: x.output_shape[1], default=None)
    return Region(
        _RegionMean(context.module, weights), tensor(inputs), index, region.shape, selected.name if selected else None
    )
