"""Attribution: heat maps of the image regions that support a class."""

import itertools
import math
from dataclasses import replace
from functools import partial
from typing import Any, overload

import numpy as np
from PIL import Image

from lamina.analysis.explanation import Explanation, Explanations
from lamina.analysis.hooks import inspection_scope, run_module
from lamina.analysis.layer_stats import compute_layer_stats
from lamina.analysis.model_context import ModelContext, ModelLike, choose_batch_size, resolve_model
from lamina.autograd import grad
from lamina.core import Tensor, enable_grad, no_grad, tensor
from lamina.errors import ModelError, SettingsError
from lamina.graph import Array
from lamina.tasks.classification.logits import as_logits, is_probability
from lamina.tasks.classification.prediction import log_softmax
from lamina.tasks.multilabel.classifier import MultiLabel, as_tag_logits
from lamina.tasks.multilabel.evaluation import sigmoid
from lamina.tasks.regression.regressor import Regression
from lamina.tasks.vector import VectorTask

METHODS = ("gradcam", "saliency", "occlusion")
MAX_IMAGE_COUNT = 32


@overload
def explain(  # type: ignore[overload-overlap]
    model: ModelLike,
    image: list[Any] | tuple[Any, ...],
    *,
    method: str | None = None,
    label: str | int | None = None,
    layer: str | None = None,
) -> Explanations: ...
@overload
def explain(
    model: ModelLike,
    image: object,
    *,
    method: str | None = None,
    label: str | int | None = None,
    layer: str | None = None,
) -> Explanation: ...
def explain(
    model: ModelLike, image: Any, *, method: str | None = None, label: str | int | None = None, layer: str | None = None
) -> Explanation | Explanations:
    """A heat map for `label`, by default the most probable class or tag, or the first regression target.

    `method` is "gradcam", "saliency" or "occlusion". The default is Grad-CAM at the last spatial feature map, or
    saliency for a network without convolutions. For a segmenter, the map shows the evidence for the pixels that it
    predicts as `label`, in the tile that has most of them. A list of images gives an `Explanations`.
    """
    if method not in (None, *METHODS):
        raise SettingsError(f"The method must be one of {', '.join(METHODS)}, not {method!r}.")
    if layer is not None and method not in (None, "gradcam"):
        raise SettingsError(f"layer applies only to method='gradcam', not to {method!r}. Omit layer.")
    has_many_images = isinstance(image, list | tuple)
    if has_many_images and not 1 <= len(image) <= MAX_IMAGE_COUNT:
        raise SettingsError(f"explain draws 1 to {MAX_IMAGE_COUNT} images in one figure, not {len(image)}.")
    context = resolve_model(model, keep_device=True)
    is_segmenter = context.predictor and context.predictor.task.name == "segmentation"
    explain_image = partial(
        _explain_mask if is_segmenter else _explain_score, context, method=method, label=label, layer=layer
    )
    return Explanations(map(explain_image, image)) if has_many_images else explain_image(image)


def _explain_mask(
    context: ModelContext, image: Any, method: str | None, label: str | int | None, layer: str | None
) -> Explanation:
    """Seg-Grad-CAM (Vinogradova et al., 2020), by default at the bottleneck. The other methods use the same score."""
    from lamina.analysis.mask_regions import LAYER_PREFIX, select_region

    region = select_region(context, image, label, layer)
    layer = region.layer if method in (None, "gradcam") else None
    pooled = ModelContext(region.module, context.preprocessing, context.classes)
    result = _explain_score(pooled, region.inputs, method, region.class_index, layer and LAYER_PREFIX + layer)
    visible = slice(region.size[0]), slice(region.size[1])
    heat = result.heat[visible]
    return replace(result, layer=layer, heat=heat / (heat.max() or 1), picture=result.picture[visible])


def _explain_score(
    context: ModelContext, image: Any, method: str | None, label: str | int | None, layer: str | None
) -> Explanation:
    module, inputs = context.module, context.prepare_input(image)
    if method in (None, "gradcam"):
        selected = compute_layer_stats(module, inputs.shape).select_layer(layer)
        if (method or layer) and not (selected and selected.is_map):
            problem = f"{layer} has none" if layer else "this network has none"
            raise SettingsError(f"Grad-CAM needs convolutional feature maps, and {problem}. Use saliency or occlusion.")
        method, layer = ("gradcam", selected.name) if selected else ("saliency", None)
    assert method is not None
    with inspection_scope(module), enable_grad():
        source, output, is_normalized = _run_with_tape(context, inputs, layer)
        logits = output.detach().numpy().reshape(-1)
        if math.prod(output.shape[2:]) > 1 or not np.isfinite(logits).all():
            raise ModelError(f"explain needs one finite output per class, but got shape {tuple(output.shape)} or NaN.")
        default_index = 0 if isinstance(context.task, Regression) else int(logits.argmax())
        index = default_index if label is None else context.resolve_class(label, len(logits))
        if method == "occlusion":
            heat = _compute_occlusion_map(context, inputs, index)
        else:
            gradient = _compute_class_gradient(output, source, index)
            heat = _compute_grad_cam(source.detach().numpy()[0], gradient) if layer else abs(gradient).max(0)
    rendered = context.render_input(inputs)
    plane = Image.fromarray(np.atleast_2d(heat).clip(0).astype(np.float32))
    heat = np.asarray(plane.resize(rendered.shape[1::-1], Image.Resampling.BILINEAR))
    result = Explanation(method, layer, context.get_class_name(index), None, heat / (heat.max() or 1), rendered)
    if isinstance(context.task, Regression):
        return replace(result, value=float(context.task.restore_units(logits)[index]))
    if isinstance(context.task, MultiLabel):
        probabilities = sigmoid(logits)
    else:
        probabilities = np.exp(logits if is_normalized else log_softmax(_add_reference_logit(logits)))
    if others := [int(other) for other in np.argsort(-logits, kind="stable")[:2] if other != index]:
        name, probability = context.get_class_name(others[0]), float(probabilities[others[0]])
        result = replace(result, runner_up=name, runner_up_probability=probability)
    return replace(result, probability=float(probabilities[index]))


def _convert_output(context: ModelContext, output: Tensor) -> Tensor:
    """Returns logits, or a regression model's standardized values."""
    if isinstance(context.task, MultiLabel):
        return as_tag_logits(output)
    return output if isinstance(context.task, Regression) else as_logits(output, len(context.classes))


def _run_with_tape(context: ModelContext, inputs: Array, layer: str | None) -> tuple[Tensor, Tensor, bool]:
    """Returns the tape's leaf (the layer's output or the image), the logits, and whether they are log-probabilities."""
    leaves = [tensor(inputs[None], requires_grad=layer is None)]

    def detach_output(name: str, output: Tensor) -> Tensor:
        leaves.append(output.detach().clone().requires_grad_())
        with enable_grad():  # the layer may be running under no_grad
            return leaves[-1].clone()

    output = run_module(context.module, leaves[0], detach_output if layer else None, only=layer)
    return leaves[-1], _convert_output(context, output), output.numel() > 1 and is_probability(output._node)


def _compute_class_gradient(output: Tensor, source: Tensor, index: int) -> Array:
    gradient = grad(output.flatten()[index], source, allow_unused=True)[0] if output.requires_grad else None
    if gradient is None:
        raise ModelError(
            "No gradient flows back from the output: the forward pass detaches it, or does not use this layer. "
            "Choose another layer, or the method occlusion."
        )
    return np.asarray(gradient.numpy()[0])


def _compute_grad_cam(maps: Array, gradient: Array) -> Array:
    """Weights each feature map by its mean gradient (Selvaraju et al., 2017)."""
    return np.tensordot(gradient.reshape(len(gradient), -1).mean(1), maps, 1)


def _add_reference_logit(logits: Array) -> Array:
    """A single logit is the log-odds against a reference class with logit 0."""
    return logits if logits.shape[-1] > 1 else np.concatenate([logits, np.zeros_like(logits)], -1)


def _compute_occlusion_map(context: ModelContext, inputs: Array, index: int) -> Array:
    """The drop in the class's log-odds when a patch is set to the mean color (Zeiler and Fergus, 2014)."""
    sizes, batch_size = inputs.shape[1:], choose_batch_size(inputs.shape)
    slices = []
    for size in sizes:
        width = math.ceil(size / 5)
        starts = np.unique(np.linspace(0, size - width, 13).round().astype(int))
        slices.append([slice(start, start + width) for start in starts])
    patches = list(itertools.product(*slices))
    occlusions = [tuple(slice(0) for _ in sizes), *patches]  # the first is empty, as the baseline
    fill = inputs.mean(tuple(range(1, inputs.ndim)), keepdims=True)
    odds: list[float] = []
    for first in range(0, len(occlusions), batch_size):
        batch = np.repeat(inputs[None], batch_size, 0)
        for image, patch in zip(batch, occlusions[first : first + batch_size], strict=False):
            image[:, *patch] = fill
        with no_grad():
            output = _convert_output(context, run_module(context.module, tensor(batch)))
        logits = _add_reference_logit(output.numpy().reshape(batch_size, -1))
        reference_logits = (
            0 if isinstance(context.task, VectorTask) else np.logaddexp.reduce(np.delete(logits, index, 1), 1)
        )
        odds.extend(logits[:, index] - reference_logits)
    drops, counts = np.zeros(sizes), np.zeros(sizes)
    for patch, occluded_odds in zip(patches, odds[1:], strict=False):
        drops[patch] += odds[0] - occluded_odds
        counts[patch] += 1
    return np.asarray(drops / counts.clip(1))
