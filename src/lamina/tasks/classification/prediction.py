"""A classifier's result for one image."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from lamina.graph import Array


@dataclass(frozen=True)
class Prediction:
    """A label and its probability, or the reason why an image has none."""

    path: str | None
    """None for an image that was not a file."""
    label: str | None = None
    """None if the probability is below the threshold, or if there is an error."""
    probability: float | None = None
    """The probability of the predicted class."""
    top: tuple[tuple[str, float], ...] = ()
    """The most probable classes with their probabilities, in descending order."""
    error: str | None = None
    inverted: bool = False
    """Whether the image was inverted to match the background of the training images."""

    @classmethod
    def from_logits(
        cls,
        path: str | None,
        logits: Array,
        classes: Sequence[str],
        top_k: int,
        threshold: float,
        *,
        normalize: bool = True,
        inverted: bool = False,
    ) -> Self:
        """Decodes one image's logits, and keeps the `top_k` most probable classes.

        With `normalize=False`, `logits` holds log-probabilities, which need not sum to 1.
        """
        scores = log_softmax(logits) if normalize else logits.astype(np.float64)
        if np.isnan(scores).any():
            return cls(path, error="The model's output is not a number. Check its weights, and this image's values.")
        indices = [int(scores.argmax())] if top_k == 1 else np.argsort(-scores, kind="stable")[:top_k].tolist()
        top = tuple((classes[index], float(np.exp(scores[index]))) for index in indices)
        label, probability = top[0]
        return cls(path, label if probability >= threshold else None, probability, top, inverted=inverted)

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields for JSON. It omits `top` if that only repeats `label`, and `inverted` if false."""
        if self.error is not None:
            return {"path": self.path, "error": self.error}
        fields: dict[str, Any] = {"path": self.path, "label": self.label, "probability": self.probability}
        if len(self.top) > 1 or self.label is None:
            fields["top"] = [{"label": label, "probability": probability} for label, probability in self.top]
        if self.inverted:
            fields["inverted"] = True
        return fields


def log_softmax(logits: Array) -> Array:
    """Computes in float64 along the last axis. Log-probabilities are unchanged."""
    with np.errstate(invalid="ignore"):
        shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    scores: Array = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return scores
