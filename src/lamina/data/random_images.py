"""Images that a user's random transforms sample anew on every read, from reproducible seeds."""

import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from lamina.data.samples import ImageLike


class RandomImages(list[ImageLike]):
    """The images without their random transforms, for the audit and evaluation. Training calls `sample_images`."""

    def __init__(self, images: Iterable[ImageLike], read_random_image: Callable[[int], ImageLike]) -> None:
        super().__init__(images)
        self._read_random_image = read_random_image

    def sample_images(self, rows: Iterable[int], seeds: Iterable[int]) -> list[ImageLike]:
        """Returns a transformed image for each row, as a function of its seed. Not thread-safe."""
        images = []
        with preserve_random_states():
            for row, seed in zip(rows, seeds, strict=True):
                seed_random_states(seed)
                images.append(self._read_random_image(row))
        return images


def _list_state_accessors() -> list[tuple[Callable[[], Any], Callable[[Any], object], Callable[[int], object]]]:
    """The getter, setter and seeding function of each global generator that a transform may use."""
    from lamina.core.generator import default_generator

    generators = [default_generator, *([torch.default_generator] if (torch := sys.modules.get("torch")) else [])]
    return [
        (random.getstate, random.setstate, random.seed),
        # NumPy and `random` use the same algorithm, so equal seeds could give them equal streams.
        (np.random.get_state, np.random.set_state, lambda seed: np.random.seed(~seed % 2**32)),
        *((generator.get_state, generator.set_state, generator.manual_seed) for generator in generators),
    ]


def seed_random_states(seed: int) -> None:
    for _, _, set_seed in _list_state_accessors():
        set_seed(seed)


def serialize_random_states() -> list[bytes]:
    """Returns a value that changes whenever a global generator is used."""
    states = (get_state() for get_state, _, _ in _list_state_accessors())
    parts = (part for state in states for part in (state if isinstance(state, tuple) else [state]))
    return [np.asarray(part).tobytes() for part in parts if part is not None]


@contextmanager
def preserve_random_states() -> Iterator[None]:
    with ExitStack() as stack:
        for get_state, set_state, _ in _list_state_accessors():
            stack.callback(set_state, get_state())
        yield
