"""Graph nodes, and the interface and traits of the ops that create them."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from enum import Enum, auto
from types import SimpleNamespace, get_original_bases
from typing import Any, Protocol, get_args

import numpy as np

from lamina.errors import GradientError, SettingsError
from lamina.graph.execution_context import context

type Shape = tuple[int, ...]
type DType = np.dtype[Any]
type Array = np.ndarray[Any, Any]
type Spec = tuple[Shape, DType]

# A node's `device` is None for the CPU, an accelerator, or this value for a constant that every device accepts.
ANY_DEVICE = "any"
_device_tracking_enabled = False
_sequence_numbers = itertools.count()


def enable_device_tracking() -> None:
    """Called when an accelerator is opened. Until then, new nodes skip device inference."""
    global _device_tracking_enabled
    _device_tracking_enabled = True


def take_sequence_number() -> int:
    """A number above that of every existing node, and below that of every later one."""
    return next(_sequence_numbers)


def _infer_device(inputs: tuple[Node, ...]) -> Any:
    device: Any = ANY_DEVICE
    for node in inputs:
        if node.device is None:
            if node.op is not SCALAR:
                device = None
        elif node.device is not ANY_DEVICE:
            return node.device
    return device


class Node:
    """One immutable value: a materialized leaf, a scalar argument, or a pending op on other nodes."""

    __slots__ = ("attrs", "device", "dtype", "has_constant_weights", "inputs", "module", "op", "sequence_number",
                 "shape", "value")  # fmt: skip

    def __init__(
        self, op: Op[Any] | None, inputs: tuple[Node, ...], attrs: Any, shape: Shape, dtype: DType, value: Any = None
    ) -> None:
        self.op = op
        self.inputs = inputs
        self.attrs = attrs
        self.shape = shape
        self.dtype = dtype
        self.value = value
        self.has_constant_weights = True  # the tape clears it if input `op.weight_index` needs a gradient
        self.sequence_number = next(_sequence_numbers)
        self.module = context.module if value is None else None
        self.device: Any = _infer_device(inputs) if _device_tracking_enabled else None

    @staticmethod
    def scalar(value: float, dtype: DType) -> Node:
        """Creates a scalar that a plan receives at run time, so that a new value needs no new plan."""
        return Node(SCALAR, (), None, (), dtype, value)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def kind(self) -> OpKind | None:
        return self.op.kind if self.op else None

    def set_value(self, storage: Any) -> None:
        """Turns this node into a leaf, which releases the graph upstream of it."""
        self.value = storage
        self.op = self.attrs = self.module = None
        self.inputs = ()

    def __repr__(self) -> str:
        return f"<{self.op.name if self.op else 'leaf'} {self.dtype}{list(self.shape)}>"


class GradContext(Protocol):
    """One call of an op, as its gradient rule sees it."""

    inputs: tuple[Node, ...]
    attrs: Any
    result: Node
    needs_input_grad: tuple[bool, ...]


def replace_nodes(ctx: GradContext, inputs: Iterable[Node], result: Node | None = None) -> GradContext:
    """A copy of `ctx` over other nodes that have the same values."""
    return SimpleNamespace(
        inputs=tuple(inputs), attrs=ctx.attrs, result=result or ctx.result, needs_input_grad=ctx.needs_input_grad
    )


class Differentiable:
    """The tape's interface to an op, or to several ops that share one gradient rule."""

    name: str
    weight_index: int | None = None  # the input that a back end may preprocess once, if it is constant

    def compute_vjp(self, ctx: GradContext, grad: Node, /) -> Sequence[Node | None]:
        """Records the gradient of each input in `ctx.needs_input_grad`, from `grad`, the gradient of the result."""
        raise GradientError(f"{self.name} has no gradient. Call .detach() on its input.")

    def compute_differentiable_vjp(self, ctx: GradContext, grad: Node, /) -> Sequence[Node | None]:
        """`compute_vjp` under `create_graph=True`, where the tape differentiates the ops that the rule records.

        Override it if `compute_vjp` reads a value that depends on an input but is off the tape, such as a saved mean.
        """
        return self.compute_vjp(ctx, grad)

    def get_saved_nodes(self, ctx: GradContext, /) -> Iterable[Node]:
        """Returns the nodes that `compute_vjp` reads. It is only a hint: an omitted node is recomputed."""
        return ()


class OpKind(Enum):
    """How an op's output elements depend on its inputs. Passes and analyses test this instead of listing ops."""

    ELEMENTWISE = auto()  # a scalar expression of the broadcast inputs
    POINTWISE = auto()  # reads input 0 at the output's index, but has no expression
    VIEW = auto()  # changes only shape, strides and offset
    COPY = auto()  # moves elements to indices that the attributes determine
    REDUCTION = auto()  # reduces `attrs.axes`
    SPATIAL = auto()  # combines pixels within each NCHW image of input 0
    OPAQUE = auto()  # none of these: passes assume that any element depends on any other


OPS: dict[str, Op[Any]] = {}


class Op[Attrs](Differentiable):
    """A primitive: its traits, shape rule, NumPy reference, gradient rule and cost.

    `Attrs` is a hashable record of all arguments except the inputs. Model files store it, and `name`.
    """

    kind: OpKind  # has no default, so that a new op cannot lose fusion unnoticed
    attrs_type: Any = None  # `Attrs`, if it is a NamedTuple
    input_counts: tuple[int, ...] = ()  # the valid counts, if the signature of `infer_shape` does not enforce them
    is_per_sample = False  # each index of axis 0 depends only on that index of input 0, and on the other inputs
    preserves_range = False  # every output element lies between the minimum and maximum of input 0
    is_eager = False  # NumPy runs it at once on materialized inputs, so that new offsets and lengths need no plans
    is_rematerialized = False  # cheaper to recompute in the backward pass than to save

    def __init_subclass__(cls, kind: OpKind | None = None) -> None:
        super().__init_subclass__()
        if kind:
            cls.kind, cls.is_per_sample = kind, cls.is_per_sample or kind is OpKind.SPATIAL
        cls.attrs_type = next((x for x in get_args(get_original_bases(cls)[0]) if hasattr(x, "_fields")), None)

    def __init__(self, name: str, *, is_registered: bool = True) -> None:
        """An op that is not registered is private to a back end, and no model file can name it."""
        if not hasattr(self, "kind"):
            raise TypeError(f"The op {name!r} has no kind. Declare its class with kind=OpKind.OPAQUE or another kind.")
        if is_registered and OPS.setdefault(name, self) is not self:
            raise SettingsError(f"There is an op named {name!r} already, and model files store ops by name. Rename it.")
        self.name = name

    def __call__(self, *inputs: Node, attrs: Attrs | None = None) -> Node:
        shape, dtype = self.infer_shape(attrs, *inputs)
        return Node(self, inputs, attrs, shape, dtype)

    def infer_shape(self, attrs: Any, *inputs: Any, **_: Any) -> Spec:
        """Returns the result's shape and dtype. Raises ShapeError, with a message that starts with the op's name."""
        raise NotImplementedError

    def compute_reference(self, attrs: Any, *inputs: Any, **_: Any) -> Array:
        """Computes the result in plain NumPy, in the inputs' precision."""
        raise NotImplementedError

    def count_macs(self, node: Node) -> int:
        """Counts the multiply-accumulates of a convolution or a matrix product."""
        return 0

    def __repr__(self) -> str:
        return self.name


class OpaqueOp(Op[Any], kind=OpKind.OPAQUE):
    """An op without rules, which the scheduler or one back end handles itself."""


SCALAR = OpaqueOp("scalar")
PLACEHOLDER = OpaqueOp("placeholder")  # an input of a captured graph
# A rule's result for an input whose gradient is zero everywhere. Unlike None, it gives the leaves behind that input a
# gradient of zeros, as PyTorch does. Unlike a node of zeros, it runs no rule on the way there.
ZERO_GRADIENT = Node.scalar(0, np.dtype(np.float32))


class RuleTable[Rule](dict[Op[Any] | type, Rule]):
    """Rules by op, or by class for a family of ops."""

    def register(self, *keys: Op[Any] | type) -> Callable[[Rule], Rule]:
        def add_rule(rule: Rule) -> Rule:
            self.update(dict.fromkeys(keys, rule))
            return rule

        return add_rule

    def find_rule(self, op: Op[Any]) -> Rule | None:
        return self.get(op) or next(filter(None, map(self.get, type(op).__mro__)), None)
