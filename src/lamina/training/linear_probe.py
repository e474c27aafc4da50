"""Starts the head from the ridge solution on the pretrained features, so that no step is spent on finding it."""

import math

import numpy as np

import lamina.nn as nn
from lamina.capture.executable import FrozenModule
from lamina.concurrency import ProgressCallback
from lamina.core import no_grad, tensor
from lamina.graph import Array
from lamina.optim.ridge import fit_ridge
from lamina.tasks.base import Task
from lamina.training.activation_cache import CHUNK_SIZE, ActivationBatches, map_chunks, run_padded

# The head is only a starting point, so a sample of a large data set suffices.
_MIN_SAMPLE_SIZE, _SAMPLES_PER_OUTPUT, _MAX_SAMPLE_SIZE = 8192, 16, 32_768
# The factors from ridge predictions to outputs that are tried. Logits need several times the scale of their targets.
_GAINS = 2 ** np.arange(0, 7, 0.25, dtype=np.float32)
_MAX_GAIN_SAMPLE_SIZE = 2048


def fit_head(
    tail: nn.Module, batches: ActivationBatches, task: Task, label_smoothing: float, progress: ProgressCallback
) -> None:
    """Overwrites the last layer of `tail`, from the first view of `batches`."""
    *body, head = tail.children()
    sample_size = min(max(_MIN_SAMPLE_SIZE, _SAMPLES_PER_OUTPUT * len(task.output_names)), _MAX_SAMPLE_SIZE)
    indices = np.random.default_rng(0).permutation(len(batches.samples))[:sample_size]
    extract_features = FrozenModule(nn.Sequential(*body, nn.Flatten()), check_independence=False)

    def compute_chunk(chunk: int) -> Array:
        activations = batches.load_activations(0, indices[chunk * CHUNK_SIZE : (chunk + 1) * CHUNK_SIZE])
        return run_padded(extract_features, activations).copy()

    features = np.stack(list(map_chunks(compute_chunk, math.ceil(len(indices) / CHUNK_SIZE), progress)))
    if not np.isfinite(features).all():
        return  # the first step reports the divergence
    samples = batches.samples.take(indices)
    fit = fit_ridge(features, task.make_ridge_targets(samples.targets), samples.clusters)
    # Held-out predictions give the confidence that is justified on new images.
    predictions, targets = (values[:_MAX_GAIN_SAMPLE_SIZE] for values in (fit.held_out_predictions, samples.targets))
    with no_grad():
        losses = [
            task.compute_loss(tensor(gain * predictions), tensor(targets), label_smoothing).item() for gain in _GAINS
        ]
    gain = _GAINS[np.argmin(losses)]
    head.load_state_dict({"weight": gain * fit.weight, "bias": gain * fit.bias})
