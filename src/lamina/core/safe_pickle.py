"""Interprets the data opcodes of a pickle. Nothing is imported, and only the caller's constructors are called.

`pickle.Unpickler` is not used: even with a restricted `find_class`, a file can make it allocate any amount of memory,
set attributes on the permitted classes, or overflow the stack while it hashes a nested key.
"""

import pickletools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

_LITERAL_OPCODES = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"),
    *("BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_CONTAINER_TYPES = {"EMPTY_DICT": dict, "EMPTY_LIST": list, "EMPTY_SET": set}
_TUPLE_LENGTHS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_SEQUENCE_TYPES = (list, tuple, dict, set, str, bytes)
_MAX_KEY_LENGTH = 32
_MAX_INTEGER_KEY = 2**64  # larger integers can be chosen so that all their hashes collide
# Estimates of the memory that one opcode, and one new container, can take.
_OPCODE_BYTES, _CONTAINER_BYTES = 32, 256


class ForbiddenObjectError(Exception):
    """The pickle needs a global or an opcode that is not allowed. The message names it."""


class BudgetExceededError(Exception):
    """The contents need more memory than the size of their file justifies."""


class MemoryBudget:
    """The number of bytes that may still be allocated for one file."""

    def __init__(self, byte_count: int) -> None:
        self._remaining_bytes = byte_count

    def reserve_bytes(self, byte_count: int) -> None:
        self._remaining_bytes -= byte_count
        if self._remaining_bytes < 0:
            raise BudgetExceededError


class Constructor(NamedTuple):
    """An allowed global that the pickle may call. It may only refer to the others."""

    function: Callable[..., Any]


def validate_key(key: Any) -> Any:
    """Returns `key` if hashing it takes bounded time and stack depth: a scalar, or a short tuple of scalars."""
    for item in key if type(key) is tuple and len(key) <= _MAX_KEY_LENGTH else (key,):
        if not isinstance(item, str | bytes | int | float | None) or (
            type(item) is int and abs(item) > _MAX_INTEGER_KEY
        ):
            raise ForbiddenObjectError("a dictionary key that is not a string, a number or a short tuple of them")
    return key


def validate_pairs(pairs: Iterable[Any]) -> list[tuple[Any, Any]]:
    return [(validate_key(key), value) for key, value in pairs]


class SafeUnpickler:
    """`allowed_globals` maps a dotted name to its value. `resolve_reference` receives each persistent id.

    A malformed pickle raises ValueError, TypeError or LookupError.
    """

    def __init__(
        self, allowed_globals: Mapping[str, Any], resolve_reference: Callable[[Any], Any], budget: MemoryBudget
    ) -> None:
        self._allowed_globals, self._resolve_reference, self._budget = allowed_globals, resolve_reference, budget
        self._stack: list[Any] = []
        self._outer_stacks: list[list[Any]] = []  # one for each open MARK
        self._memo: dict[int, Any] = {}

    def load_value(self, file: Any) -> Any:
        """Reads one pickle from `file`, whose `read(n)` must allocate no more than the bytes that remain."""
        self._stack, self._outer_stacks, self._memo = [], [], {}
        for opcode, argument, _ in pickletools.genops(file):
            self._budget.reserve_bytes(_OPCODE_BYTES)
            self._execute_opcode(opcode.name, argument)
        return self._stack.pop()

    def _pop_to_mark(self) -> list[Any]:
        items, self._stack = self._stack, self._outer_stacks.pop()
        return items

    def _pop_items(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _get_top(self, expected_type: type) -> Any:
        if not isinstance(self._stack[-1], expected_type):
            raise TypeError(f"expected a {expected_type.__name__}")
        return self._stack[-1]

    def _execute_opcode(self, name: str, argument: Any) -> None:
        match name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = self._stack[-1]
            case "MARK":
                self._outer_stacks.append(self._stack)
                self._stack = []
            case "APPEND" | "APPENDS":
                items = self._pop_items(1) if name == "APPEND" else self._pop_to_mark()
                self._get_top(list).extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._pop_items(2) if name == "SETITEM" else self._pop_to_mark()
                dict_ = self._get_top(dict)
                for key, value in validate_pairs(zip(items[::2], items[1::2], strict=True)):
                    dict_[key] = value
            case "ADDITEMS":
                items = self._pop_to_mark()
                self._get_top(set).update(map(validate_key, items))
            case "BUILD":
                self._set_attributes(self._stack.pop())
            case _:
                value = self._create_value(name, argument)  # may replace `_stack`
                self._stack.append(value)

    def _set_attributes(self, attributes: Any) -> None:
        """Restores the one attribute that a state dictionary has."""
        if (
            type(self._stack[-1]) is not OrderedDict
            or type(attributes) is not dict
            or attributes.keys() - {"_metadata"}
        ):
            raise ForbiddenObjectError("an object with attributes")
        vars(self._stack[-1]).update(attributes)

    def _create_value(self, name: str, argument: Any) -> Any:
        if name in _LITERAL_OPCODES:
            return argument
        if name in _CONSTANTS:
            return _CONSTANTS[name]
        if name in _TUPLE_LENGTHS:
            return tuple(self._pop_items(_TUPLE_LENGTHS[name]))
        if name in _CONTAINER_TYPES:
            self._budget.reserve_bytes(_CONTAINER_BYTES)
            return _CONTAINER_TYPES[name]()
        match name:
            case "TUPLE":
                return tuple(self._pop_to_mark())
            case "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "GLOBAL":
                return self._find_global(argument.replace(" ", "."))
            case "STACK_GLOBAL":
                return self._find_global(".".join(self._pop_items(2)))
            case "REDUCE":
                return self._call_constructor(*self._pop_items(2))
            case "BINPERSID":
                self._budget.reserve_bytes(_CONTAINER_BYTES)
                return self._resolve_reference(self._stack.pop())
        raise ForbiddenObjectError(f"the pickle opcode {name}")

    def _find_global(self, name: str) -> Any:
        if name not in self._allowed_globals:
            raise ForbiddenObjectError(f"{name[:100]!r}")
        return self._allowed_globals[name]

    def _call_constructor(self, constructor: Any, arguments: Any) -> Any:
        if type(constructor) is not Constructor or type(arguments) is not tuple:
            raise TypeError("expected a constructor and its arguments")
        # A constructor may copy its arguments, which the memo can supply any number of times.
        item_count = len(arguments) + sum(len(x) for x in arguments if isinstance(x, _SEQUENCE_TYPES))
        self._budget.reserve_bytes(_CONTAINER_BYTES + item_count * _OPCODE_BYTES)
        return constructor.function(*arguments)
