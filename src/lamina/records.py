"""Converts records (named tuples and dataclasses) to and from JSON values, validated by their annotations."""

import dataclasses
from collections.abc import Collection, Mapping
from functools import cache
from types import NoneType
from typing import Annotated, Any, NamedTuple, TypeAliasType, Union, get_args, get_origin, get_type_hints

import numpy as np

_MAX_INTEGER = 2**63 - 1


class Minimum(NamedTuple):
    """The lower bound of a number, as in `Annotated[int, Minimum(0)]`."""

    value: float


@dataclasses.dataclass(frozen=True)
class RecordCodec:
    """Encodes and decodes the records of one file format."""

    field_names: Mapping[str, str] = dataclasses.field(default_factory=dict)  # stored keys by Python name
    ignored_keys: Collection[str] = ()  # never written, and skipped when read
    max_length: int = _MAX_INTEGER  # of a sequence
    symbolic_type: Any = None  # a generic record that may replace any number

    def encode(self, value: Any) -> Any:
        """Converts records to dictionaries, and other tuples to lists."""
        if _is_record_type(type(value)):
            names = [name for name in _get_field_types(value.__class__) if name not in self.ignored_keys]
            return {self.field_names.get(name, name): self.encode(getattr(value, name)) for name in names}
        if isinstance(value, tuple | list):
            return [self.encode(item) for item in value]
        return value.item() if isinstance(value, np.generic) else value

    def decode(self, hint: Any, value: Any, path: str = "record") -> Any:
        """Returns `value` as type `hint`. Raises ValueError, with the `path` of the invalid field."""
        hint = _resolve_alias(hint)
        if hint is Any or (hint in (bool, str, NoneType) and type(value) is hint):
            return value
        if hint is bool and value in (0, 1):
            return bool(value)
        if hint in (int, float):
            if isinstance(value, int | hint) and (type(value) is float or abs(value) <= _MAX_INTEGER):
                return value
            if self.symbolic_type and isinstance(value, dict):
                field_types = dict.fromkeys(_get_field_types(self.symbolic_type), hint)
                scalar_codec = dataclasses.replace(self, symbolic_type=None)
                return scalar_codec._decode_fields(self.symbolic_type, field_types, value, path)
        origin, arguments = get_origin(hint), get_args(hint)
        if origin is Annotated:
            if not (number := self.decode(arguments[0], value, path)) >= arguments[1].value:
                raise ValueError(f"{path}={number} is not at least {arguments[1].value}")
            return number
        if origin is Union:  # its members must have distinct JSON types
            matches = (member for member in arguments if _get_json_type(member) is _get_json_type(type(value)))
            return self.decode(next(matches, arguments[0]), value, path)
        if origin in (tuple, list) and isinstance(value, tuple | list) and len(value) <= self.max_length:
            hints = arguments[:1] * len(value) if origin is list or arguments[-1] is ... else arguments
            if len(hints) == len(value):
                return origin([self.decode(hints[index], item, path) for index, item in enumerate(value)])
        if origin is dict and isinstance(value, dict):
            return {key: self.decode(arguments[1], item, path) for key, item in value.items()}
        if _is_record_type(hint) and isinstance(value, dict):
            return self._decode_fields(hint, _get_field_types(hint), value, path)
        if origin is None and hint not in (int, float) and isinstance(value, hint):
            return value
        raise ValueError(f"{path}: expected {getattr(hint, '__name__', hint)} but got {value!r:.60}")

    def _decode_fields(self, record_type: Any, hints: Mapping[str, Any], stored: dict[str, Any], path: str) -> Any:
        names = {self.field_names.get(name, name): name for name in hints}
        fields = {}
        for key, value in stored.items():
            if key in self.ignored_keys:
                continue
            if key not in names:
                raise ValueError(f"{path} has the unknown field {key!r:.60}")
            fields[names[key]] = self.decode(hints[names[key]], value, f"{path}.{key}")
        try:
            return record_type(**fields)
        except TypeError:
            missing = [key for key in names if key not in stored]
            raise ValueError(f"{path} lacks a required field among {', '.join(missing)}") from None


decode_record = RecordCodec().decode


def _resolve_alias(hint: Any) -> Any:
    return hint.__value__ if isinstance(hint, TypeAliasType) else hint


def _is_record_type(hint: Any) -> bool:
    return hasattr(hint, "_fields") or dataclasses.is_dataclass(hint)


@cache
def _get_field_types(record_type: Any) -> dict[str, Any]:
    return get_type_hints(record_type, include_extras=True)


def _get_json_type(hint: Any) -> Any:
    hint = _resolve_alias(hint)
    if get_origin(hint) is Annotated:
        return _get_json_type(get_args(hint)[0])
    hint = get_origin(hint) or hint
    return dict if _is_record_type(hint) else {tuple: list, int: float}.get(hint, hint)
