"""The registries of a module's parameters, buffers and children."""

import weakref
from collections import UserDict
from collections.abc import Iterator
from typing import Any

MEMBER_KINDS = ("_parameters", "_buffers", "_modules")


class Members[Member](UserDict[str, Member]):
    """One kind of member, in order of registration.

    Each entry is mirrored in the module's `__dict__`, so `self.weight` is a plain attribute read on every step.
    """

    def __init__(self, module: object) -> None:
        self.data = {}
        # Weak, so that reference counting frees a module, including the pending initialization of its weights.
        self._module = weakref.ref(module)

    def __setitem__(self, name: str, member: Member) -> None:
        self.data[name] = member
        if (module := self._module()) is not None:
            module.__dict__[name] = member

    def __delitem__(self, name: str) -> None:
        del self.data[name]
        if (module := self._module()) is not None:
            del module.__dict__[name]

    def copy(self) -> dict[str, Member]:  # type: ignore[override]
        """A plain dictionary, whose changes do not reach the module."""
        return dict(self.data)


def validate_member(module: Any, members: Members[Any], name: str, value: Any, kind: type) -> None:
    """Raises unless `value` can be registered in `members` under `name`."""
    if not isinstance(name, str):
        raise TypeError(f"A member's name must be a string, not {name!r}.")
    if not name or "." in name:
        raise KeyError(f"A member's name cannot be empty or contain a dot, as {name!r} does.")
    if name not in members and hasattr(module, name):
        raise KeyError(f"{type(module).__name__} already has an attribute {name!r}. Choose another name.")
    if value is not None and not isinstance(value, kind):
        raise TypeError(f"{name!r} must be a {kind.__name__} or None, not {type(value).__name__}.")


def iterate_members(
    module: Any, kind: str, prefix: str, recurse: bool, remove_duplicate: bool
) -> Iterator[tuple[str, Any]]:
    """The members of one of `MEMBER_KINDS`, with their dotted paths."""
    seen = set()
    owners = module.named_modules(prefix=prefix, remove_duplicate=remove_duplicate) if recurse else [(prefix, module)]
    for path, owner in owners:
        for name, member in getattr(owner, kind).data.items():
            if member is not None and not (remove_duplicate and id(member) in seen):
                seen.add(id(member))
                yield join_path(path, name), member


def find_member[Member](module: Any, path: str, kind: type[Member]) -> Member:
    """The instance of `kind` at a dotted path."""
    member = module
    for name in filter(None, path.split(".")):
        member = getattr(member, name, None)
    if not isinstance(member, kind):
        raise AttributeError(f"{type(module).__name__} has no {kind.__name__} at {path!r}.")
    return member


def join_path(prefix: str, name: str) -> str:
    """The path of `name` inside the module at `prefix`."""
    return f"{prefix}.{name}" if prefix and name else prefix or name
