"""Embeddings: the features that a network's head reads."""

import os
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from lamina.capture.executable import FrozenModule
from lamina.concurrency import ProgressCallback
from lamina.core import Tensor, cat, wrap_node
from lamina.data.intensity import Window
from lamina.errors import DataError, ModelError, SettingsError
from lamina.filesystem import atomic_write, expand_user_path, path_exists, prepare_output_path
from lamina.graph import Array, Node, topological_sort
from lamina.nn import Module
from lamina.ops.matmul import Product
from lamina.tasks.base import BatchOutput, Task
from lamina.tasks.predictor import BatchedExecutable, Images, Predictor, is_single_image, iterate_images, run_batches

# A predictor replaces its executable whenever the module changes, which drops the entry.
_extractors: WeakKeyDictionary[BatchedExecutable, dict[int, FrozenModule]] = WeakKeyDictionary()


class Embeddings(NamedTuple):
    """The embeddings of the readable ones among many images."""

    paths: list[str | None]
    embeddings: Array
    """float32, with a row for each of `paths`."""
    skipped: list[tuple[str | None, str]]
    """The path and the error of each unreadable image."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes `paths` and `embeddings` to an npz file that loads without pickle."""
        check_embeddings_path(path)
        with atomic_write(prepare_output_path(path)) as temp_path, temp_path.open("wb") as file:
            np.savez(file, paths=np.array([name or "" for name in self.paths], str), embeddings=self.embeddings)


def check_embeddings_path(path: str | os.PathLike[str]) -> None:
    """Raises unless `path` is a new npz file or holds earlier embeddings, so that a typo cannot overwrite data."""
    target = expand_user_path(path)
    if target.suffix.lower() != ".npz":
        raise SettingsError(f"The file to write must end in .npz, as in embeddings.npz, but is {target}.")
    if path_exists(target) and _list_archive_members(target) != {"paths.npy", "embeddings.npy"}:
        raise SettingsError(f"{target} exists and holds no earlier embeddings. Name another file.")


def _list_archive_members(path: Path) -> set[str]:
    with suppress(zipfile.BadZipFile):
        if path.is_file():
            with zipfile.ZipFile(path) as archive:
                return set(archive.namelist())
    return set()


def embed_images(
    predictor: Predictor[Any, Any],
    images: Images,
    *,
    invert: bool = True,
    window: Window | None = None,
    progress: ProgressCallback | None = None,
) -> Embeddings:
    """Like `Classifier.embed`, but returns the paths too and skips unreadable images. Refuses a segmentation model."""
    if predictor.preprocessing.fit == "tile":
        raise ModelError("A segmentation model has features per pixel, and no embedding. Give a model of another task.")
    image_count = 0
    if progress and not is_single_image(images, predictor.preprocessing.channels):
        images = list(iterate_images(images, predictor.preprocessing.channels))
        image_count = len(images)
    paths, rows, skipped = [], [], []
    for batch in _stream_embeddings(predictor, images, invert, window):
        paths += [path for path, error in zip(batch.paths, batch.errors, strict=True) if not error]
        skipped += [(path, error) for path, error in zip(batch.paths, batch.errors, strict=True) if error]
        rows.append(batch.outputs[[not error for error in batch.errors]])
        if progress and image_count:
            progress(len(paths) + len(skipped), image_count)
    if not paths:
        raise DataError(skipped[0][1] if skipped else "There are no images to embed. Give image files or directories.")
    return Embeddings(paths, np.concatenate(rows), skipped)


class EmbeddingPredictor[TaskT: Task, EvaluationT](Predictor[TaskT, EvaluationT]):
    """A predictor whose head reads one vector of features for each image."""

    def embed(self, images: Images, *, invert: bool = True, window: Window | None = None) -> Array:
        """The float32 features that the head reads: a vector for one image, or a row for each of several.

        The arguments are those of `predict`. An unreadable image raises DataError; `embed_images` skips it.
        """
        _, embeddings, skipped = embed_images(self, images, invert=invert, window=window)
        if skipped:
            raise DataError(f"{skipped[0][1]} To skip unreadable images, use lamina.classifier.embed_images.")
        return embeddings[0] if is_single_image(images, self.preprocessing.channels) else embeddings


def _stream_embeddings(
    predictor: Predictor[Any, Any], images: Images, invert: bool, window: Window | None
) -> Iterator[BatchOutput]:
    executable, preprocessing = predictor._get_executable(), predictor.preprocessing
    batch_size = 1 if is_single_image(images, preprocessing.channels) else executable.batch_size
    extractors = _extractors.setdefault(executable, {})
    if batch_size not in extractors:
        module, batch_factor = _HeadInput(predictor.module), executable.batch_size // batch_size
        extractors[batch_size] = FrozenModule(module, check_independence=False, batch_factor=batch_factor)
    preprocessing = preprocessing.with_overrides(invert=invert, window=window)
    return run_batches(
        extractors[batch_size], batch_size, preprocessing, iterate_images(images, preprocessing.channels)
    )


class _HeadInput(Module):
    """Returns the inputs of the last weighted layers of `module`. It reads the pending graph, so it must be traced."""

    def __init__(self, module: Module) -> None:
        self.module = module

    def forward(self, images: Tensor) -> Tensor:
        features = []
        for source, product in _find_head_inputs(self.module(images)._node, images._node).items():
            values: Any = wrap_node(source)
            is_spatial = len(product.shape) == values.ndim == 4 and product.shape[2:] != (1, 1)
            features.append((values.mean((2, 3)) if is_spatial else values).reshape(len(images), -1))
        if not features:
            raise ModelError(f"{type(self.module).__name__} has no linear or convolutional layer, so it has no head.")
        return cat(features, 1).float()


def _find_head_inputs(output: Node, images: Node) -> dict[Node, Node]:
    """Maps the activation of each last product of an activation and a weight to that product."""
    activations = {images}
    for node in topological_sort([output]):
        if not activations.isdisjoint(node.inputs):
            activations.add(node)
    head_inputs, visited, queue = {}, {output}, [output]
    for node in queue:
        sources = [source for source in node.inputs if source in activations]
        if isinstance(node.op, Product) and len(sources) == 1:
            head_inputs[sources[0]] = node
        else:
            queue += [source for source in dict.fromkeys(sources) if source not in visited]
            visited.update(sources)
    return head_inputs
