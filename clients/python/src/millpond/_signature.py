"""Turns a call of a task into its job's body and back, and likewise the task's result."""

import functools
import inspect
import json
import typing
from collections.abc import Callable, Mapping
from typing import Any

from ._codec import Codec, codec_for, fields
from ._server import to_json

_BY_POSITION_ONLY = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.VAR_POSITIONAL)

# Nobody expects a result of no stated type to come back as more than JSON. And refusing it would
# fail a job whose work is done. So such values are written by their own classes.
_result_encoder = json.JSONEncoder(
    ensure_ascii=False,
    allow_nan=False,
    separators=(",", ":"),
    default=lambda value: codec_for(type(value)).dump(value),
)


class Signature:
    """A task's parameters and result. Its annotations are read late, so they can name what follows."""

    def __init__(self, task: str, function: Callable[..., object]) -> None:
        self._task = task
        self._function = function
        self._parameters = inspect.signature(function).parameters
        for parameter in self._parameters.values():
            if parameter.kind in _BY_POSITION_ONLY:
                raise TypeError(
                    f"task `{task}` takes `{parameter}` only by position, but a job names each of "
                    "its arguments; make it an ordinary parameter, such as a list"
                )
        self._positions = [
            name for name, it in self._parameters.items() if it.kind is it.POSITIONAL_OR_KEYWORD
        ]

    def check(self) -> None:
        """Raises TypeError if an annotation is one that JSON cannot carry."""
        _ = self._arguments, self._result

    def dump_arguments(self, args: tuple[object, ...], kwargs: Mapping[str, object]) -> str:
        codec = self._arguments
        named = {**dict(zip(self._positions, args, strict=False)), **kwargs}
        try:
            if len(named) < len(args) + len(kwargs):
                raise TypeError(
                    f"there are too many, or one is given twice; it has {self._positions}"
                )
            values = codec.dump(named)
        except TypeError as error:
            raise TypeError(f"wrong arguments for task `{self._task}`: {error}") from None
        try:
            text = to_json(values)
            _require_text_keys(values)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"the arguments for task `{self._task}` cannot be JSON: {error}. Annotate each "
                "parameter with its full type, so that it can be written and read back"
            ) from None
        return text

    def load_arguments(self, body: str | bytes) -> dict[str, Any]:
        codec = self._arguments
        try:
            arguments: dict[str, Any] = codec.load(json.loads(body or "{}"))
        except (TypeError, ValueError) as error:
            raise TypeError(f"the job's body does not fit task `{self._task}`: {error}") from None
        return arguments

    def dump_result(self, result: object) -> str:
        return _result_encoder.encode(self._result.dump(result))

    def load_result(self, result: object) -> Any:
        try:
            return self._result.load(result)
        except TypeError as error:
            raise TypeError(f"the job's result does not fit task `{self._task}`: {error}") from None

    @functools.cached_property
    def _hints(self) -> dict[str, Any]:
        try:
            return typing.get_type_hints(self._function)
        except NameError as error:
            raise TypeError(
                f"task `{self._task}` has an annotation that is not known at run time ({error}); "
                "import it at the top of the module, and not under TYPE_CHECKING"
            ) from None

    @functools.cached_property
    def _arguments(self) -> Codec:
        annotations, required, others = {}, set(), None
        for name, parameter in self._parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                others = self._hints.get(name, Any)
                continue
            annotations[name] = self._hints.get(name, Any)
            if parameter.default is parameter.empty:
                required.add(name)
            elif parameter.default is None:
                annotations[name] = typing.Optional[annotations[name]]  # noqa: UP045
        try:
            return fields(annotations, required, others)
        except TypeError as error:
            raise TypeError(f"task `{self._task}` cannot take {error}") from None

    @functools.cached_property
    def _result(self) -> Codec:
        annotation = self._hints.get("return", Any)
        try:
            return codec_for(Any if annotation is typing.NoReturn else annotation)
        except TypeError as error:
            raise TypeError(f"task `{self._task}` cannot return its result: {error}") from None


def _require_text_keys(value: object) -> None:
    """Refuses the keys that `json` would turn into text, with no annotation to turn them back."""
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise TypeError(f"the key {key!r} would arrive as text")
        value = list(value.values())
    if isinstance(value, list | tuple):
        for part in value:
            _require_text_keys(part)
