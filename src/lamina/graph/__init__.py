"""The graph of immutable values that ops record and back ends run."""

from lamina.graph.execution_context import context as context
from lamina.graph.node import ANY_DEVICE as ANY_DEVICE
from lamina.graph.node import OPS as OPS
from lamina.graph.node import PLACEHOLDER as PLACEHOLDER
from lamina.graph.node import SCALAR as SCALAR
from lamina.graph.node import ZERO_GRADIENT as ZERO_GRADIENT
from lamina.graph.node import Array as Array
from lamina.graph.node import Differentiable as Differentiable
from lamina.graph.node import DType as DType
from lamina.graph.node import GradContext as GradContext
from lamina.graph.node import Node as Node
from lamina.graph.node import Op as Op
from lamina.graph.node import OpaqueOp as OpaqueOp
from lamina.graph.node import OpKind as OpKind
from lamina.graph.node import RuleTable as RuleTable
from lamina.graph.node import Shape as Shape
from lamina.graph.node import Spec as Spec
from lamina.graph.node import enable_device_tracking as enable_device_tracking
from lamina.graph.node import replace_nodes as replace_nodes
from lamina.graph.program import DetachedProgram as DetachedProgram
from lamina.graph.program import Program as Program
from lamina.graph.program import topological_sort as topological_sort
