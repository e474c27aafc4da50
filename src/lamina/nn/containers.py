"""Containers of modules or parameters, by index or by name."""

import operator
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self

from lamina.core import Tensor
from lamina.cuda import device_count
from lamina.errors import UnsupportedError
from lamina.nn.members import Members
from lamina.nn.module import Module
from lamina.nn.parameter import Parameter


class _Container(Module):
    """A module whose contents are its children."""

    @property
    def _lamina_items(self) -> Members[Any]:
        return self._modules

    def _lamina_set_item(self, name: str, item: Any) -> None:
        self.add_module(name, item)

    def __len__(self) -> int:
        return len(self._lamina_items)


class _ParameterContainer(_Container):
    """A module whose contents are its parameters. Plain tensors become parameters as they are added."""

    @property
    def _lamina_items(self) -> Members[Any]:
        return self._parameters

    def _lamina_set_item(self, name: str, item: Any) -> None:
        self.register_parameter(name, Parameter(item) if type(item) is Tensor else item)

    def extra_repr(self) -> str:
        return "\n".join(
            f"({name}): Parameter of shape {tuple(item.shape)}" for name, item in self._lamina_items.items()
        )


class _List(_Container):
    def __iter__(self) -> Iterator[Any]:
        return iter(self._lamina_items.data.values())

    def _lamina_get_key(self, index: int) -> str:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"Index {index} is outside a {type(self).__name__} of length {len(self)}.")
        return list(self._lamina_items.data)[index]

    def _lamina_get_slice(self, index: slice) -> _List:
        return ModuleList(list(self)[index])

    def _lamina_replace_items(self, items: Iterable[Any]) -> None:
        self._lamina_items.clear()
        self.extend(items)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._lamina_get_slice(index)
        return self._lamina_items[self._lamina_get_key(index)]

    def __setitem__(self, index: int, item: Any) -> None:
        self._lamina_set_item(self._lamina_get_key(index), item)

    def __delitem__(self, index: int | slice) -> None:
        items = list(self)
        del items[index]
        self._lamina_replace_items(items)

    def append(self, item: Any) -> Self:
        """Appends `item`."""
        index = len(self)
        while str(index) in self._lamina_items:  # A slice of a Sequential keeps its original keys.
            index += 1
        self._lamina_set_item(str(index), item)
        return self

    def extend(self, items: Iterable[Any]) -> Self:
        """Appends each of `items`."""
        for item in list(items):
            self.append(item)
        return self

    def __iadd__(self, items: Iterable[Any]) -> Self:
        return self.extend(items)

    def insert(self, index: int, item: Any) -> Self:
        """Inserts `item` before `index`, and renumbers the keys."""
        *items, added = self.append(item)
        items.insert(index, added)
        self._lamina_replace_items(items)
        return self

    def pop(self, index: int | slice) -> Any:
        """Removes and returns the item at `index`."""
        item = self[index]
        del self[index]
        return item


class _Dict(_Container):
    def __iter__(self) -> Iterator[str]:
        return iter(self._lamina_items)

    def __contains__(self, key: str) -> bool:
        return key in self._lamina_items

    def __getitem__(self, key: str) -> Any:
        return self._lamina_items[key]

    def __setitem__(self, key: str, item: Any) -> None:
        self._lamina_set_item(key, item)

    def __delitem__(self, key: str) -> None:
        del self._lamina_items[key]

    def keys(self) -> KeysView[str]:
        return self._lamina_items.keys()

    def values(self) -> ValuesView[Any]:
        return self._lamina_items.values()

    def items(self) -> ItemsView[str, Any]:
        return self._lamina_items.items()

    def pop(self, key: str) -> Any:
        return self._lamina_items.pop(key)

    def clear(self) -> None:
        self._lamina_items.clear()

    def update(self, items: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        for key, item in dict(items).items():
            self._lamina_set_item(key, item)


class Sequential(_List):
    """Calls its modules in order. Takes them as arguments, or as one mapping from names to modules."""

    def __init__(self, *args: Any) -> None:
        if len(args) == 1 and isinstance(args[0], Mapping):
            for name, module in args[0].items():
                self.add_module(name, module)
        elif len(args) == 1 and isinstance(args[0], list | tuple):
            raise TypeError("Sequential takes its modules as separate arguments. Write Sequential(*layers).")
        else:
            self.extend(args)

    def _lamina_get_slice(self, index: slice) -> Sequential:
        return Sequential(dict(list(self._modules.items())[index]))

    def __add__(self, other: Sequential) -> Sequential:
        return Sequential(*self, *other)

    def forward(self, input: Any) -> Any:
        module: Any
        for module in self._modules.data.values():
            input = module(input)
        return input


class ModuleList(_List):
    """A list that registers its modules as children."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(modules or ())

    def __add__(self, other: Iterable[Module]) -> ModuleList:
        return ModuleList([*self, *other])


class ModuleDict(_Dict):
    """A dictionary that registers its modules as children."""

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        self.update(modules or {})


class ParameterList(_ParameterContainer, _List):
    """A list that registers its tensors as parameters."""

    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        self.extend(values or ())

    def _lamina_get_slice(self, index: slice) -> ParameterList:
        return ParameterList(list(self)[index])


class ParameterDict(_ParameterContainer, _Dict):
    """A dictionary that registers its tensors as parameters."""

    def __init__(self, parameters: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] | None = None) -> None:
        self.update(parameters or {})


class DataParallel(Module):
    """Calls `module` on its current device. For several GPUs, use `nn.parallel.DistributedDataParallel`."""

    def __init__(self, module: Module, device_ids: Iterable[int] | None = None) -> None:
        if len(list(device_ids or ())) > 1 and device_count():  # Without a GPU, PyTorch ignores them too.
            raise UnsupportedError("DataParallel uses one GPU. For several, use nn.parallel.DistributedDataParallel.")
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)
