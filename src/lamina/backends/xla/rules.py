"""The signature of a lowering rule, and the rule table."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from lamina.backends import cuda, cudnn
from lamina.backends.xla.buffers import TO_CHANNELS_FIRST, TO_CHANNELS_LAST
from lamina.graph import DType, Op, RuleTable, Shape

type Value = Any  # a traced array


class Settings(NamedTuple):
    """The user's flags that affect an executable."""

    tf32_products: bool
    tf32_convolutions: bool
    deterministic: bool

    @staticmethod
    def from_flags() -> Settings:
        return Settings(bool(cuda.matmul.allow_tf32), bool(cudnn.allow_tf32), bool(cudnn.deterministic))


class OpCall(NamedTuple):
    """One node without its values."""

    op: Any
    attrs: Any
    shape: Shape
    dtype: DType
    settings: Settings
    is_bf16: bool = False  # the first input was stored as bfloat16


type Rule = Callable[..., Value]
RULES = RuleTable[Rule]()


def to_channels_last(x: Value) -> Value:
    """Converts to the physical layout of every 4-D value: NHWC images and OHWI filters, which cuDNN prefers."""
    return x.transpose(TO_CHANNELS_LAST) if x.ndim == 4 else x


def to_channels_first(x: Value) -> Value:
    return x.transpose(TO_CHANNELS_FIRST) if x.ndim == 4 else x


def to_physical_axes(axes: Iterable[int], x: Value) -> tuple[int, ...]:
    return tuple([TO_CHANNELS_FIRST[axis] if x.ndim == 4 else axis for axis in axes])


def register_rule(*ops: Op[Any] | type, physical: bool = False) -> Callable[[Rule], Rule]:
    """Registers `rule(call, *inputs)`. It receives the logical layout, or the physical one if `physical`."""

    def add_rule(rule: Rule) -> Rule:
        def run_in_logical_layout(call: OpCall, *inputs: Value) -> Value:
            return to_channels_last(rule(call, *map(to_channels_first, inputs)))

        RULES.register(*ops)(rule if physical else run_in_logical_layout)
        return rule

    return add_rule
