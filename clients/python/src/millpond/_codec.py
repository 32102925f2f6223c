"""Turns values into JSON and back, by their annotations.

Both ways check the value, so a wrong argument fails where it is sent, and not in a worker later.
"""

import base64
import dataclasses
import enum
import functools
import json
import reprlib
import types
import typing
from collections import abc
from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import PurePath
from typing import Any, NamedTuple
from uuid import UUID

from . import _models
from ._times import parse_time

Convert = Callable[[Any], Any]


class Codec(NamedTuple):
    dump: Convert
    """Returns a value as what `json` can write."""
    load: Convert
    """Returns the value for what `json` has read."""


AS_IS = Codec(lambda value: value, lambda value: value)

_TEXTS: dict[type, tuple[Convert, Convert]] = {
    bytes: (lambda data: base64.b64encode(data).decode(), base64.b64decode),
    datetime: (datetime.isoformat, parse_time),
    # With `str`, a datetime keeps its time of day, and so is refused as a date and not cut short.
    date: (lambda day: date.fromisoformat(str(day)).isoformat(), date.fromisoformat),
    time: (time.isoformat, time.fromisoformat),
    UUID: (str, UUID),
    Decimal: (str, Decimal),
}
_COLLECTIONS: dict[object, type] = {
    **dict.fromkeys([list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable], list),
    **dict.fromkeys([set, abc.Set, abc.MutableSet], set),
    frozenset: frozenset,
    tuple: tuple,
}


def codec_for(annotation: Any) -> Codec:
    """Returns the codec of a type, or raises TypeError if its values cannot be JSON."""
    kind, parts = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if kind in (Any, object) or isinstance(kind, typing.TypeVar):
        return AS_IS
    if kind is typing.Annotated:
        return codec_for(parts[0])
    if isinstance(kind, typing.NewType):
        return codec_for(kind.__supertype__)
    if type(kind).__name__ == "TypeAliasType":
        return _lazy(lambda: codec_for(kind.__value__))
    if kind is typing.Literal:
        return _choice({_plain(value): value for value in parts})
    if kind in (typing.Union, types.UnionType):
        return _union(parts)
    if kind in (None, types.NoneType, bool, int, str):
        return Codec(check := _checked(kind or types.NoneType, AS_IS.dump), check)
    if kind is float:
        return Codec(check := _checked(int | float, float), check)
    if kind is timedelta:
        load = _checked(int | float, lambda length: timedelta(seconds=length))
        return Codec(_checked(timedelta, timedelta.total_seconds), load)
    if kind in _TEXTS:
        return Codec(_checked(kind, _TEXTS[kind][0]), _checked(str, _TEXTS[kind][1]))
    if kind is tuple and parts and parts[-1] is not ...:
        return _tuple([codec_for(part) for part in parts])
    if kind in _COLLECTIONS:
        return _collection(_COLLECTIONS[kind], codec_for(parts[0] if parts else Any))
    if kind in (dict, abc.Mapping, abc.MutableMapping):
        return _mapping(*map(codec_for, parts)) if parts else _mapping(AS_IS, AS_IS)
    if parts and isinstance(kind, type) and _class(kind):
        raise TypeError(f"{annotation} is generic, which works only for pydantic's models")
    if isinstance(kind, type) and (codec := _class(kind)):
        return codec
    raise TypeError(f"{_shown(annotation)} cannot be JSON; use its id, a dataclass or a dict")


@functools.cache
def _class(kind: Any) -> Codec | None:
    if issubclass(kind, enum.Enum):
        return Codec(_checked(kind, _plain), _checked(object, kind))
    if issubclass(kind, PurePath):
        return Codec(_checked(kind, str), _checked(str, kind))
    if hasattr(kind, "model_validate_json"):
        dump, load = (functools.partial(way, kind) for way in (_models.dump, _models.load))
        return Codec(
            _checked(object, lambda model: dump(_require_exactly(kind, model))),
            _checked(object, load),
        )
    # A class's fields are looked at on first use, since one of them may be the class itself.
    if hasattr(kind, "__required_keys__"):
        return _lazy(lambda: fields(typing.get_type_hints(kind), kind.__required_keys__))
    if dataclasses.is_dataclass(kind):
        return _lazy(lambda: _dataclass(kind))
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return _lazy(lambda: _record(kind, kind._fields))
    return None


def fields(annotations: Mapping[str, Any], required: abc.Set[str], others: Any = None) -> Codec:
    """Returns the codec of a dict with these keys. `others` is the type under any further key."""
    codecs = {name: _at(name, codec_for, annotation) for name, annotation in annotations.items()}
    other = None if others is None else codec_for(others)

    def convert(way: int, values: Mapping[str, Any]) -> dict[str, Any]:
        if not required <= values.keys():
            raise TypeError(f"`{min(required - values.keys())}` is missing")
        converted = {}
        for name, value in values.items():
            if not (codec := codecs.get(name, other)):
                raise TypeError(f"`{name}` is unknown; the names are {list(codecs)}")
            converted[name] = _at(name, codec[way], value)
        return converted

    dump, load = (_checked(dict, functools.partial(convert, way)) for way in (0, 1))
    return Codec(dump, load)


def _dataclass(kind: Any) -> Codec:
    hints = typing.get_type_hints(kind)
    if any(isinstance(hint, dataclasses.InitVar) for hint in hints.values()):
        raise TypeError(
            f"{kind.__name__} has an InitVar, so it cannot be made again from its fields"
        )
    names = [field.name for field in dataclasses.fields(kind)]
    return _record(
        kind, names, [field.name for field in dataclasses.fields(kind) if not field.init]
    )


def _record(kind: Any, names: abc.Sequence[str], set_later: abc.Sequence[str] = ()) -> Codec:
    hints = typing.get_type_hints(kind)
    codec = fields({name: hints.get(name, Any) for name in names}, set())

    def dump(record: object) -> Any:
        _require_exactly(kind, record)
        return codec.dump({name: getattr(record, name) for name in names if hasattr(record, name)})

    def load(values: object) -> Any:
        loaded = codec.load(values)
        later = {name: loaded.pop(name) for name in set_later if name in loaded}
        record = kind(**loaded)
        for name, value in later.items():
            object.__setattr__(record, name, value)
        return record

    return Codec(dump, load)


def _union(members: tuple[Any, ...]) -> Codec:
    codecs = [codec_for(member) for member in members if member is not types.NoneType]

    def first(way: int, value: object) -> tuple[int, Any]:
        """Returns which codec is the first to take the value, and what it makes of it."""
        if value is None and len(codecs) < len(members):
            return 0, None
        errors = []
        for at, codec in enumerate(codecs):
            try:
                return at, codec[way](value)
            except TypeError as error:
                errors.append(str(error))
        raise TypeError(", and ".join(errors))

    def dump(value: object) -> Any:
        writer, dumped = first(0, value)
        if len(codecs) == 1:
            return dumped
        reader, loaded = first(1, dumped)
        # A member can take a value of another's type, as `float` does an int and `list` a set.
        may_differ = reader != writer or isinstance(value, int | tuple | abc.Set)
        if may_differ and loaded != value:
            raise TypeError(
                f"{reprlib.repr(value)} would be read back as {reprlib.repr(loaded)}, since their "
                "JSON is alike; tell the types apart, as with a Literal field"
            )
        return dumped

    return Codec(dump, lambda value: first(1, value)[1])


def _choice(by_json: Mapping[object, object]) -> Codec:
    def load(value: object) -> object:
        if not isinstance(value, abc.Hashable) or value not in by_json:
            raise TypeError(f"{reprlib.repr(value)} is not one of {list(by_json)}")
        return by_json[value]

    return Codec(lambda value: _plain(load(_plain(value))), load)


def _collection(kind: type, item: Codec) -> Codec:
    def dump(items: abc.Iterable[object]) -> list[object]:
        if isinstance(items, str | bytes | Mapping):
            raise TypeError(f"{reprlib.repr(items)} is not a {kind.__name__}")
        return [item.dump(it) for it in items]

    load = _checked(list, lambda items: kind(map(item.load, items)))
    return Codec(_checked(abc.Iterable, dump), load)


def _tuple(codecs: list[Codec]) -> Codec:
    def convert(way: int, items: abc.Sequence[object]) -> list[object]:
        if len(items) != len(codecs):
            raise TypeError(f"{reprlib.repr(items)} does not have {len(codecs)} items")
        return [codec[way](item) for codec, item in zip(codecs, items, strict=True)]

    dump = _checked(tuple | list, functools.partial(convert, 0))
    return Codec(dump, _checked(list, lambda items: tuple(convert(1, items))))


def _mapping(key: Codec, item: Codec) -> Codec:
    """JSON's keys are text, so any other key is written as the text of its own JSON."""

    def dump_key(name: object) -> object:
        dumped = key.dump(name)
        if key is AS_IS:
            return dumped
        text = dumped if isinstance(dumped, str) else json.dumps(dumped)
        if load_key(text) != name:
            raise TypeError(f"the key {name!r} would be read back as {load_key(text)!r}")
        return text

    def load_key(text: str) -> object:
        try:
            return key.load(text)
        except TypeError:
            return key.load(json.loads(text))

    return Codec(
        _checked(Mapping, lambda pairs: {dump_key(k): item.dump(v) for k, v in pairs.items()}),
        _checked(dict, lambda pairs: {load_key(k): item.load(v) for k, v in pairs.items()}),
    )


def _lazy(build: Callable[[], Codec]) -> Codec:
    built = functools.cache(build)
    return Codec(lambda value: built().dump(value), lambda value: built().load(value))


def _checked(kind: Any, convert: Convert) -> Convert:
    """Returns `convert` for the instances of `kind`, which refuses all else with a TypeError."""

    def checked(value: object) -> Any:
        is_stray_bool = isinstance(value, bool) and kind not in (bool, object)
        if is_stray_bool or not isinstance(value, kind):
            raise TypeError(f"{reprlib.repr(value)} is not {_shown(kind)}")
        try:
            return convert(value)
        except (ValueError, ArithmeticError) as error:
            raise TypeError(f"{reprlib.repr(value)} does not fit: {error}") from None

    return checked


def _require_exactly(kind: type, value: object) -> object:
    # An instance of a subclass would lose its own fields on the way.
    if type(value) is not kind:
        raise TypeError(f"{reprlib.repr(value)} is {_shown(type(value))}, not {_shown(kind)}")
    return value


def _at(name: str, convert: Convert, value: object) -> Any:
    try:
        return convert(value)
    except TypeError as error:
        raise TypeError(f"`{name}`: {error}") from None


def _plain(value: object) -> object:
    return value.value if isinstance(value, enum.Enum) else value


def _shown(kind: object) -> str:
    return kind.__name__ if isinstance(kind, type) else str(kind)
