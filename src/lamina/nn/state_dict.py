"""Saves and loads state dictionaries through PyTorch's overridable methods and hooks, with rollback on errors."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lamina.core import Tensor, no_grad, tensor
from lamina.errors import ModelError, ShapeError
from lamina.nn.hooks import Hook, RemovableHandle
from lamina.nn.members import MEMBER_KINDS, Members, join_path

EXTRA_STATE_KEY = "_extra_state"
_MAX_LISTED_KEYS = 5


class StateDictError(ModelError, RuntimeError):
    """A state dictionary that does not fit a module. It is a RuntimeError too, as in PyTorch."""

    problems = ""  # The incompatible keys, without the remedy.


class IncompatibleKeys(NamedTuple):
    """The keys that `load_state_dict(strict=False)` skipped."""

    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if self.missing_keys or self.unexpected_keys:
            return f"IncompatibleKeys(missing_keys={self.missing_keys}, unexpected_keys={self.unexpected_keys})"
        return "<All keys matched successfully>"


def load_state(module: Any, state: Mapping[str, Any], strict: bool) -> IncompatibleKeys:
    """Calls `_load_from_state_dict` and the load hooks of `module` and its descendants, parents first."""
    if not isinstance(state, Mapping):
        raise TypeError(f"load_state_dict takes a mapping from names to tensors but got {type(state).__name__}.")
    metadata = getattr(state, "_metadata", None) or {}
    keys, error_messages = IncompatibleKeys([], []), list[str]()

    def load_module(current: Any, entries: dict[str, Any], prefix: str) -> None:
        current._load_from_state_dict(entries, prefix, dict(metadata.get(prefix[:-1], {})), True, *keys, error_messages)
        entries_by_child: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        for key, value in entries.items():
            name, dot, _ = str(key).removeprefix(prefix).partition(".")
            if dot and str(key).startswith(prefix):
                entries_by_child[name][key] = value
        for name, child in current._modules.data.items():
            if child is not None:
                load_module(child, entries_by_child[name], f"{prefix}{name}.")
        for hook in tuple(current._load_state_dict_post_hooks.values()):
            if hook(current, keys) is not None:
                raise TypeError("A load_state_dict post-hook must change incompatible_keys in place and return None.")

    copies = _copy_entries(module, state)
    with _rollback_on_error(module):
        load_module(module, copies, "")
        if error_messages or (strict and any(keys)):
            raise _make_error(module, state, keys if strict else IncompatibleKeys([], []), error_messages)
    return keys


def _copy_entries(module: Any, state: Mapping[str, Any]) -> dict[str, Any]:
    """`state` may hold the tensors that are about to be overwritten, or arrays that share their memory."""
    has_shared_memory = any(x._ref.is_shared for x in (*module.parameters(), *module.buffers()))
    copies = OrderedDict(state)
    with no_grad():
        for key, value in state.items():
            if isinstance(value, Tensor):
                copies[key] = value.clone()
            elif has_shared_memory and isinstance(value, np.ndarray):
                copies[key] = value.copy()
    return copies


def load_local_state(
    module: Any, state: Mapping[str, Any], prefix: str, keys: IncompatibleKeys, error_messages: list[str]
) -> None:
    """Loads the tensors and extra state of `module` itself, and appends any problems to `keys` and `error_messages`."""
    targets = get_local_tensors(module)
    for name, target in targets.items():
        key = prefix + name
        if key not in state:
            if name != "num_batches_tracked":  # Published weights often predate BatchNorm's counter.
                keys.missing_keys.append(key)
            continue
        value = state[key] if isinstance(state[key], Tensor) else np.asarray(state[key])
        if value.dtype.kind not in "biuf":
            error_messages.append(f"Type mismatch: {key} holds {type(state[key]).__name__}, not numbers")
        elif value.shape != target.shape and (value.shape, target.shape) != ((1,), ()):
            shapes = f"{tuple(value.shape)} where the module has {tuple(target.shape)}"
            error_messages.append(f"Size mismatch: {key} has shape {shapes}")
        else:
            with no_grad():
                source = value if isinstance(value, Tensor) else tensor(value, dtype=target.dtype)
                target.copy_(source if source.shape == target.shape else source.reshape(()))

    known_names = set(targets)
    if hasattr(type(module), "set_extra_state"):
        known_names.add(EXTRA_STATE_KEY)
        if prefix + EXTRA_STATE_KEY in state:
            module.set_extra_state(state[prefix + EXTRA_STATE_KEY])
        else:
            keys.missing_keys.append(prefix + EXTRA_STATE_KEY)
    for key in state:
        name, dot, _ = str(key).removeprefix(prefix).partition(".")
        if str(key).startswith(prefix) and name not in (module._modules.data if dot else known_names):
            keys.unexpected_keys.append(key)


@contextmanager
def _rollback_on_error(module: Any) -> Iterator[None]:
    """Restores attributes, members and tensor values, any of which an override may have changed."""
    attributes = [(descendant, vars(descendant).copy()) for descendant in module.modules()]
    members = [(saved[kind], saved[kind].copy()) for _, saved in attributes for kind in MEMBER_KINDS]
    with no_grad():
        tensors = [(x, x.detach(), x.clone()) for x in (*module.parameters(), *module.buffers())]
    try:
        yield
    except BaseException:
        for descendant, saved in attributes:
            vars(descendant).clear()
            vars(descendant).update(saved)
        for container, entries in members:
            container.data = entries
        for target, alias, value in tensors:
            with suppress(ShapeError):  # An expanded tensor rejects every write, so it is unchanged.
                alias.copy_(value)
            target.data = alias
        raise


def _make_error(
    module: Any, state: Mapping[str, Any], keys: IncompatibleKeys, error_messages: Sequence[str]
) -> StateDictError:
    key_lists = {"Missing": keys.missing_keys, "Unexpected": keys.unexpected_keys}
    problems = [f"{kind} keys: {_format_keys(names)}." for kind, names in key_lists.items() if names]
    if error_messages:
        problems.append(f"{_format_keys(error_messages, '; ')}.")
    remedy = "Build the module as it was when saved"
    remedy += ", or leave those entries out and pass strict=False." if error_messages else ", or pass strict=False."
    if any(f"module.{name}" in state for name in keys.missing_keys):
        remedy = 'Its keys start with "module.", as a parallel wrapper\'s do. Remove that, or save net.module.'
    summary = f"The state does not fit {type(module).__name__}, which is unchanged."
    error = StateDictError("\n".join([summary, *problems, remedy]))
    error.problems = "\n".join(problems)
    return error


def _format_keys(items: Sequence[str], separator: str = ", ") -> str:
    # Keys come from files: escape control characters.
    text = separator.join(repr(str(item))[1:-1] for item in items[:_MAX_LISTED_KEYS])
    return text if len(items) <= _MAX_LISTED_KEYS else f"{text} and {len(items) - _MAX_LISTED_KEYS} more"


def get_local_tensors(module: Any) -> dict[str, Any]:
    """The parameters and persistent buffers of `module` itself, by name."""
    excluded = module._non_persistent_buffers_set
    buffers = {name: buffer for name, buffer in module._buffers.data.items() if name not in excluded}
    return {name: tensor for name, tensor in (module._parameters.data | buffers).items() if tensor is not None}


def get_persistent_tensors(module: Any) -> dict[str, Any]:
    """The parameters and persistent buffers of `module` and its descendants, by attribute path.

    Unlike in `state_dict`, which user code can change, each key is a real path and each value a registered tensor.
    """
    return {
        join_path(path, name): tensor
        for path, descendant in module.named_modules(remove_duplicate=False)
        for name, tensor in get_local_tensors(descendant).items()
    }


class Stateful:
    """The state methods of `Module`. Define `get_extra_state` and `set_extra_state` to save more than tensors."""

    _version = 1
    _modules: Members[Any]
    _state_dict_pre_hooks: dict[int, Hook]
    _state_dict_hooks: dict[int, Hook]
    _load_state_dict_pre_hooks: dict[int, Hook]
    _load_state_dict_post_hooks: dict[int, Hook]

    def state_dict(
        self, destination: dict[str, Any] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """Parameters and buffers by path. The entries follow later training: `copy.deepcopy` makes a snapshot."""
        state = destination
        if state is None:
            state = OrderedDict()
            vars(state)["_metadata"] = {}
        local_metadata = {"version": self._version}
        getattr(state, "_metadata", {})[prefix[:-1]] = local_metadata
        for hook in tuple(self._state_dict_pre_hooks.values()):
            hook(self, prefix, keep_vars)
        self._save_to_state_dict(state, prefix, keep_vars)
        for name, child in self._modules.data.items():
            if child is not None:
                child.state_dict(destination=state, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
        for hook in tuple(self._state_dict_hooks.values()):
            if (result := hook(self, state, prefix, local_metadata)) is not None:
                state = result
        return state

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, value in get_local_tensors(self).items():
            destination[prefix + name] = value if keep_vars else value.detach()
        if get_extra_state := getattr(type(self), "get_extra_state", None):
            destination[prefix + EXTRA_STATE_KEY] = get_extra_state(self)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Copies tensors or NumPy arrays into the module. An error leaves the module unchanged."""
        return load_state(self, state_dict, strict)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        for hook in tuple(self._load_state_dict_pre_hooks.values()):
            hook(self, state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        keys = IncompatibleKeys(missing_keys, unexpected_keys) if strict else IncompatibleKeys([], [])
        load_local_state(self, state_dict, prefix, keys, error_msgs)

    def register_state_dict_pre_hook(self, hook: Hook) -> RemovableHandle:
        """Calls `hook(module, prefix, keep_vars)` before `state_dict` reads this module."""
        return RemovableHandle(self._state_dict_pre_hooks, hook)

    def register_state_dict_post_hook(self, hook: Hook) -> RemovableHandle:
        """Calls `hook(module, state_dict, prefix, local_metadata)`, which may change `state_dict` in place."""
        return RemovableHandle(self._state_dict_hooks, partial(_call_in_place_hook, hook))

    def _register_state_dict_hook(self, hook: Hook) -> RemovableHandle:
        return RemovableHandle(self._state_dict_hooks, hook)

    def register_load_state_dict_pre_hook(self, hook: Hook) -> RemovableHandle:
        """Calls `hook` with the module and the arguments of `_load_from_state_dict`, before this module loads."""
        return RemovableHandle(self._load_state_dict_pre_hooks, hook)

    def _register_load_state_dict_pre_hook(self, hook: Hook, with_module: bool = False) -> RemovableHandle:
        return self.register_load_state_dict_pre_hook(hook if with_module else partial(_call_without_module, hook))

    def register_load_state_dict_post_hook(self, hook: Hook) -> RemovableHandle:
        """Calls `hook(module, incompatible_keys)` after loading. It may change the two lists of keys in place."""
        return RemovableHandle(self._load_state_dict_post_hooks, hook)


def _call_in_place_hook(hook: Hook, *args: Any) -> None:
    if hook(*args) is not None:
        raise RuntimeError("A state_dict post-hook must change state_dict in place and return None.")


def _call_without_module(hook: Hook, module: Stateful, *args: Any) -> None:
    hook(*args)
