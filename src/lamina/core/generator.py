"""Random state: a seed, and the number of sampling calls recorded since it was set."""

import math
import os
from operator import index
from typing import Any, Self

import numpy as np

from lamina.backends import cudnn
from lamina.core.devices import resolve_accelerator
from lamina.core.node_ref import make_leaf, record_op
from lamina.core.tensor_base import TensorBase, wrap_node
from lamina.errors import SettingsError
from lamina.graph import DType, Node, Shape, context
from lamina.ops.elementwise import cast
from lamina.ops.movement import ToShape
from lamina.ops.random import FIRST_MULTIPLIER, GOLDEN_GAMMA, RANDOM_BITS, SECOND_MULTIPLIER, UNIFORM

_MASK = 2**64 - 1


def _mix_bits(bits: int) -> int:
    bits = (bits + GOLDEN_GAMMA) & _MASK
    bits = (bits ^ bits >> 30) * FIRST_MULTIPLIER & _MASK
    bits = (bits ^ bits >> 27) * SECOND_MULTIPLIER & _MASK
    return bits ^ bits >> 31


class Generator:
    """A counter-based random stream. Each sample is determined when it is recorded, whenever and wherever it runs."""

    def __init__(self, device: Any = "cpu") -> None:
        resolve_accelerator(device)  # raises if the device is absent
        self.manual_seed(0)

    def manual_seed(self, seed: int) -> Self:
        """Starts the stream of this seed from its beginning."""
        self._seed, self._counter = int(seed) & _MASK, 0
        return self

    def seed(self) -> int:
        """Takes a seed from the operating system."""
        return self.manual_seed(int.from_bytes(os.urandom(8))).initial_seed()

    def initial_seed(self) -> int:
        """The seed that the stream started from."""
        return self._seed

    def get_state(self) -> Any:  # a `Tensor`, which is defined above this module
        """The seed and the counter, as 16 bytes for `set_state`."""
        return wrap_node(make_leaf(np.array([self._seed, self._counter], "<u8").view(np.uint8)))

    def set_state(self, new_state: Any) -> Self:
        """Restores a state that `get_state` returned."""
        state = np.array(new_state)
        if state.shape != (16,) or state.dtype != np.uint8:
            raise SettingsError("new_state must be 16 uint8 values. Pass what get_rng_state() returned.")
        self._seed, self._counter = map(index, state.view("<u8"))
        return self

    def numpy(self) -> np.random.Generator:
        """A NumPy generator seeded from this one, whose counter it advances by one."""
        return np.random.default_rng(self._generate_key())

    def _generate_key(self) -> int:
        self._counter = counter = self._counter + 1
        return _mix_bits(_mix_bits(self._seed) + counter * GOLDEN_GAMMA)


default_generator = Generator()
default_generator.seed()


def sample_uniform(shape: Shape, dtype: DType, generator: Generator | None = None) -> TensorBase:
    """A pending tensor of uniform samples in [0, 1)."""
    # Each rank samples its rows of the global batch, so that results do not depend on the number of ranks.
    shard_offset = context.shard[0] * math.prod(shape[1:]) if context.shard and shape[:1] == context.shard[1:] else 0
    stream = (generator or default_generator)._generate_key()

    def record_uniform(offset: int) -> Node:
        key = make_leaf(np.array([stream, shard_offset + offset], np.uint64).view(np.int64))
        return cast(record_op(UNIFORM, (key,), ToShape(shape)), dtype)

    values = wrap_node(record_uniform(0))
    if dtype == np.float64:  # a distant part of the same stream supplies the next 23 bits
        return values + (wrap_node(record_uniform(1 << 62)) - 0.5) * 2.0**-RANDOM_BITS
    return values


def manual_seed(seed: int) -> Generator:
    """Seeds the default generator, which makes all later sampling reproducible."""
    return default_generator.manual_seed(seed)


seed = default_generator.seed
initial_seed = default_generator.initial_seed
set_rng_state = default_generator.set_state


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Asks a GPU for the same bits on every run, at some cost in speed. The CPU always gives them."""
    cudnn.deterministic = bool(mode)
