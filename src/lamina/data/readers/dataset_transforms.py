"""Inspects the transforms of a map-style data set. They are recognized by attribute names, as torchvision's have."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lamina.data.random_images import serialize_random_states
from lamina.errors import DataError

type Step = Callable[[Any], Any]
type StepRunner = Callable[[Step, Any], Any]


class Normalization(NamedTuple):
    mean: tuple[float, ...]
    std: tuple[float, ...]


def find_normalization(dataset: object) -> Normalization | None:
    """Returns the arguments of the `Normalize` transform in `dataset`, or in the data sets that it wraps."""
    steps = _flatten_steps(getattr(dataset, _find_transform_attribute(dataset) or "", None))
    normalizations = [
        Normalization(*(tuple(np.asarray(values, float).ravel().tolist()) for values in (step.mean, step.std)))
        for step in steps
        if type(step).__name__ == "Normalize" and hasattr(step, "mean") and hasattr(step, "std")
    ]
    inherited = set(map(find_normalization, _list_wrapped(dataset)))
    normalizations += filter(None, inherited)
    if len(inherited) > 1 or len(normalizations) > 1:
        raise DataError("The data set applies Normalize twice, or differently in its parts. Use the same one, once.")
    return normalizations[0] if normalizations else None


def record_random_step(random_steps: list[Step], step: Step, image: Any) -> Any:
    """A `StepRunner` that adds `step` to `random_steps` if it uses a global generator."""
    previous_states, result = serialize_random_states(), step(image)
    if serialize_random_states() != previous_states and step not in random_steps:
        random_steps.append(step)
    return result


@contextmanager
def intercept_steps(dataset: object, run_step: StepRunner) -> Iterator[None]:
    """Inside the block, each step of the data set's transforms is called through `run_step`."""

    def apply_steps(transform: Any, *arguments: Any, **keywords: Any) -> Any:
        if keywords or len(arguments) != 1:  # another calling convention, as in Albumentations
            return transform(*arguments, **keywords)
        (image,) = arguments
        for step in _flatten_steps(transform):
            image = run_step(step, image)
        return image

    with ExitStack() as stack:
        for holder in {id(member): member for member in _iterate_members(dataset)}.values():
            if name := _find_transform_attribute(holder):
                attributes = vars(holder)
                stack.callback(attributes.__setitem__, name, attributes[name])
                attributes[name] = partial(apply_steps, attributes[name])
        yield


def _find_transform_attribute(dataset: object) -> str | None:
    attributes: Mapping[str, Any] = getattr(dataset, "__dict__", {})
    return next((name for name in ("transform", "transforms") if callable(attributes.get(name))), None)


def _flatten_steps(transform: Any) -> list[Any]:
    if type(transform).__name__ == "Compose" and hasattr(transform, "transforms"):
        return [step for member in transform.transforms for step in _flatten_steps(member)]
    return [] if transform is None else [transform]


def _list_wrapped(dataset: object) -> list[object]:
    attributes: Mapping[str, Any] = getattr(dataset, "__dict__", {})
    members = attributes.get("datasets")
    return members if isinstance(members, list) else [attributes[x] for x in ("dataset", "subset") if x in attributes]


def _iterate_members(dataset: object) -> Iterator[object]:
    yield dataset
    for member in _list_wrapped(dataset):
        yield from _iterate_members(member)
