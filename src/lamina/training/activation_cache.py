"""Runs the frozen start of a network (the trunk) once per image, so that training computes only the rest (the tail)."""

import math
from collections.abc import Callable, Iterator
from itertools import product, takewhile
from typing import cast

import numpy as np

import lamina.nn as nn
from lamina.concurrency import ProgressCallback
from lamina.core import Tensor, devices, tensor
from lamina.data import Batches
from lamina.data.batches import ArrayCache
from lamina.data.image_ops import Size
from lamina.distributed.launcher import get_process_group
from lamina.graph import Array
from lamina.models.base import get_end_layer
from lamina.models.convnext import ConvNeXt
from lamina.models.mobilenet import EfficientNet, MobileNetV3, MobileNetV4
from lamina.models.resnet import ResNet
from lamina.training.layer_roles import find_frozen_layers

# The families whose forward pass calls each child once, in the order of registration.
type SequentialFamily = ConvNeXt | EfficientNet | MobileNetV3 | MobileNetV4 | ResNet

# Frozen layers always run at this batch size, so an image's activations do not depend on how it was requested.
CHUNK_SIZE = 16
# The cache is copied to a device if it is within both limits. Otherwise each step uploads its batch.
_MAX_DEVICE_BYTES, _MAX_DEVICE_FRACTION = 1 << 31, 0.25


def split_network(network: nn.Module, freeze: str) -> tuple[nn.Sequential, nn.Sequential] | None:
    """Returns the trunk and the tail, which share the layers of `network`, or None if it has no frozen start."""
    if not isinstance(network, SequentialFamily.__value__):
        return None
    head = get_end_layer(network, "head")[1]
    frozen, layers = find_frozen_layers(network, freeze, [head]), list(_iterate_layers(network))
    layers.insert(-1, nn.Flatten())  # ResNet flattens with a function
    trunk = list(takewhile(lambda layer: layer in frozen or not list(layer.parameters()), layers[:-1]))
    return (nn.Sequential(*trunk), nn.Sequential(*layers[len(trunk) :])) if trunk else None


def _iterate_layers(container: nn.Module) -> Iterator[nn.Module]:
    for child in container.children():
        yield from _iterate_layers(child) if isinstance(child, nn.Sequential) else [child]


def run_padded(function: Callable[[Array], Array], inputs: Array) -> Array:
    """Calls a frozen module on at most `CHUNK_SIZE` inputs, padded to that batch size."""
    padding = np.zeros((CHUNK_SIZE - len(inputs), *inputs.shape[1:]), inputs.dtype)
    return function(np.concatenate([inputs, padding]) if len(padding) else inputs)[: len(inputs)]


def map_chunks(compute_chunk: Callable[[int], Array], chunk_count: int, progress: ProgressCallback) -> Iterator[Array]:
    """Yields the rows of every chunk on every rank, in order. Each chunk is computed by one rank."""
    group = get_process_group()
    for start in range(0, chunk_count, group.size):
        progress(start, chunk_count)
        index = start + group.rank
        for rows in group.all_gather(compute_chunk(index) if index < chunk_count else ()):
            yield from rows


class ActivationBatches(Batches):
    """Batches whose `images`, after `cache_activations`, are the trunk's outputs.

    A view is one fixed augmentation of every image, and the epochs cycle through the views.
    """

    _activations: ArrayCache | None = None
    _device_activations: Tensor | None = None

    @property
    def is_cached(self) -> bool:
        return self._activations is not None

    def cache_activations(self, trunk: Callable[[Array], Array], view_count: int, progress: ProgressCallback) -> None:
        """Fills the cache. Activations that exceed its bounds are computed again whenever they are needed."""
        self._trunk, self._view_count = trunk, view_count
        image_count, group = len(self.samples), get_process_group()
        chunk_count = math.ceil(image_count / CHUNK_SIZE)

        def compute_chunk(index: int) -> Array:
            view, chunk = divmod(index, chunk_count)
            return first if index == 0 else self._compute_activations(self._build_view(view, chunk))

        first = self._compute_activations(self._build_view(0, 0))
        rows: Iterator[Array] = iter(())

        def load_first(count: int) -> Iterator[Array]:
            nonlocal rows
            # The ranks' disks may differ, but all must compute the same chunks.
            view, remainder = divmod(max(group.all_gather(count)), image_count)
            rows = map_chunks(compute_chunk, view * chunk_count + math.ceil(remainder / CHUNK_SIZE), progress)
            return (row for _, row in zip(range(count), rows, strict=False))

        # An empty array marks a miss, so that `_build_images` computes a batch's misses together.
        cache = ArrayCache(lambda index: first[:0], view_count * image_count, first[0].nbytes, load_first)
        for _ in rows if group.size > 1 else ():
            pass
        self._activations = cache

    def upload_activations(self, device: devices.device) -> None:
        """Copies the training cache to `device` if it fits. Batches then gather their `images` there, as a tensor."""
        accelerator, image_count = devices.resolve_accelerator(device), len(self.samples)
        if accelerator is None:
            return
        example = self.load_activations(0, np.arange(1))
        memory_bytes = accelerator.describe()[1].get("bytes_limit", math.inf)
        if 2 * example.size * self._view_count * image_count > min(
            _MAX_DEVICE_BYTES, _MAX_DEVICE_FRACTION * memory_bytes
        ):
            return
        rows = np.empty((self._view_count, image_count, example.size), np.float16)
        for view, start in product(range(self._view_count), range(0, image_count, CHUNK_SIZE)):
            indices = np.arange(start, min(start + CHUNK_SIZE, image_count))
            rows[view, indices] = self.load_activations(view, indices).reshape(len(indices), -1)
        self._device_activations = tensor(rows.reshape(-1, example.size), device=device)
        self._activation_shape = example.shape[1:]

    def load_activations(self, view: int, indices: Array) -> Array:
        """Returns the trunk's float32 outputs for one view of the samples at `indices`."""
        assert self._activations is not None
        rows = [self._activations[view * len(self.samples) + index] for index in indices.tolist()]
        misses = [position for position, row in enumerate(rows) if not row.size]
        for start in range(0, len(misses), CHUNK_SIZE):
            positions = misses[start : start + CHUNK_SIZE]
            locations = (divmod(index, CHUNK_SIZE) for index in indices[positions].tolist())
            images = np.concatenate([self._build_view(view, chunk, range(row, row + 1)) for chunk, row in locations])
            for position, row in zip(positions, self._compute_activations(images), strict=True):
                rows[position] = row
        if not rows:  # a rank without rows still needs their shape
            return self.load_activations(view, np.arange(1))[:0]
        return np.stack(rows, dtype=np.float32)

    def _build_images(self, indices: Array, size: Size, epoch: int, step: int, rows: range) -> Array:
        if self._activations is None:
            return super()._build_images(indices, size, epoch, step, rows)
        view, indices = epoch % self._view_count, indices[rows.start : rows.stop]
        if self._device_activations is None or not rows:
            return self.load_activations(view, indices)
        selected = self._device_activations[tensor(view * len(self.samples) + indices)]
        return cast(Array, selected.float().reshape(-1, *self._activation_shape))

    def _build_view(self, view: int, chunk: int, rows: range | None = None) -> Array:
        indices = np.arange(chunk * CHUNK_SIZE, min((chunk + 1) * CHUNK_SIZE, len(self.samples)))
        return super()._build_images(indices, self.preprocessing.size, view, chunk, rows or range(len(indices)))

    def _compute_activations(self, images: Array) -> Array:
        """Training activations are float16. Those for evaluation are not rounded, so the saved model scores alike."""
        activations = run_padded(self._trunk, images)
        if not self.shuffle:
            return activations.copy()
        limit = np.finfo(np.float16).max
        return activations.clip(-limit, limit).astype(np.float16)
