"""Turns pydantic's models into JSON and back, without importing pydantic."""

import itertools
import json
import typing
from typing import Any


def load(kind: Any, values: object) -> Any:
    # A strict model takes a date as text only from JSON.
    return kind.model_validate_json(json.dumps(values))


def dump(kind: Any, model: Any) -> Any:
    unset, problem = _unset(model), ""
    # A field's alias for writing need not be one that it is read by. And the fields that are unset
    # may be all that tells the members of a union apart.
    for exclude, by_alias in itertools.product([unset, None], [True, False]):
        values = model.model_dump(mode="json", by_alias=by_alias, round_trip=True, exclude=exclude)
        try:
            loaded = _parts(load(kind, values))
        except ValueError as error:
            problem = problem or str(error)
            continue
        # Pydantic writes a SecretStr as asterisks, for one, and the task would then get those.
        parts = _parts(model).items()
        changed = [name for name, part in parts if _contents(part) != _contents(loaded.get(name))]
        if not changed:
            return values
        problem = f"{changed} would change, as a secret, an excluded field or an Any can"
    raise TypeError(f"this {kind.__name__} would not be read back from its JSON: {problem}")


def _is_model(value: object) -> bool:
    return hasattr(type(value), "model_fields")


def _unset(value: Any) -> dict[Any, Any]:
    """Returns pydantic's `exclude` for the fields that were left at their defaults, at any depth.

    Those are then unset in the task too, where `exclude_unset` may rely on it. Any other default
    from a factory than an empty one is sent, since it could differ there. So is a Literal, which tells models apart.
    """
    if getattr(value, "__pydantic_root_model__", False):
        return _unset(value.root)
    unset = {}
    if _is_model(value):
        for name, field in type(value).model_fields.items():
            is_empty = field.default_factory in (list, dict, set)
            default = field.default_factory() if is_empty else field.default
            is_default = name not in value.model_fields_set and getattr(value, name) == default
            if is_default and typing.get_origin(field.annotation) is not typing.Literal:
                unset[name] = True
    return {key: within for key, part in _parts(value).items() if (within := _unset(part))} | unset


def _contents(value: Any) -> object:
    """Returns what has to be equal in two models: all their fields, and not what is private."""
    parts = {key: _contents(part) for key, part in _parts(value).items()}
    if _is_model(value):
        return type(value), parts
    return parts or value


def _parts(value: Any) -> dict[Any, Any]:
    if _is_model(value):
        fields = {name: getattr(value, name) for name in type(value).model_fields}
        return fields | (value.model_extra or {})
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else {}
