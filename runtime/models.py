"""Typed values: dataclasses, msgspec and pydantic models, times, UUIDs, enums and NumPy values.

All of them are stored as plain JSON. The type is restored from an annotation: for a message, that
of the handler's parameter, and for a step's result, its function's return annotation. Nothing is
pickled, and neither pydantic nor NumPy is imported unless the handler's own code has done so.
"""

import annotationlib
import dataclasses
import inspect
import sys
import typing
from collections import abc
from collections.abc import Callable, Iterator
from datetime import date, time, timedelta
from enum import Enum
from functools import lru_cache, partial
from typing import Any
from uuid import UUID

import msgspec

from .events import Event

#: Turns JSON into a value. It raises ValueError, naming the field, if the JSON does not fit.
type Decoder = Callable[[bytes], Any]

_PLAIN: Decoder = msgspec.json.Decoder().decode
_SCALARS = (date, time, timedelta, UUID, Enum)
_STREAMS = (abc.Iterator, abc.Iterable, abc.Generator)
_ASYNC_STREAMS = (abc.AsyncIterator, abc.AsyncIterable, abc.AsyncGenerator)
_PLAIN_BASES: list[tuple[type, type]] = [(str, str), (int, int), (float, float), (frozendict, dict)]
_ERRORS_SHOWN = 5
_MASK = "**********"  # what pydantic writes in place of a secret


def is_typed(value: Any) -> bool:
    kind = type(value)
    return _is_model(kind) or issubclass(kind, (*_SCALARS, frozendict)) or _is_numpy(kind)


def to_plain(value: Any) -> Any:
    """Converts a typed value to dicts, lists, strings and numbers."""
    return msgspec.to_builtins(value, enc_hook=as_json_value, str_keys=True)


def as_json_value(value: Any) -> Any:
    """The `enc_hook` for msgspec: converts a value of a type that msgspec does not know."""
    if _is_numpy(type(value)):
        return value.tolist()
    if _is_pydantic(type(value)):
        return value.model_dump(mode="json", by_alias=True, round_trip=True)
    for known, plain in _PLAIN_BASES:
        if isinstance(value, known):
            return plain(value)
    raise TypeError(f"{type(value).__name__} is not a JSON value")


def message_decoder(handler: Callable[..., Any]) -> Decoder:
    """Returns the decoder for the handler's message parameter.

    Only an annotation that contains a model is enforced. Others, such as `dict`, are ignored.
    """
    try:
        signature = inspect.signature(handler, annotation_format=annotationlib.Format.FORWARDREF)
    except ValueError:  # compiled code may have no signature
        return _PLAIN
    parameters = list(signature.parameters.values())
    if len(parameters) < 2 or parameters[1].kind > parameters[1].POSITIONAL_OR_KEYWORD:
        return _PLAIN
    annotation = _evaluated(parameters[1].annotation, handler)
    return _decoder(annotation) if any(map(_is_model, _classes_in(annotation))) else _PLAIN


def result_decoder(function: Callable[..., Any]) -> Decoder:
    """Returns the decoder for a step's result: its return value, or the list of what it yields."""
    target = _function_behind(function)
    if inspect.isclass(target):
        return _result_decoder(typing.cast("abc.Hashable", target))
    written = annotationlib.get_annotations(target, format=annotationlib.Format.FORWARDREF)
    if "return" not in written:
        return _PLAIN
    annotation = _evaluated(written["return"], target)
    try:
        return _result_decoder(annotation)
    except TypeError:  # the annotation is unhashable, so bypass the cache
        return _result_decoder.__wrapped__(annotation)


@lru_cache(1000)
def _result_decoder(annotation: Any) -> Decoder:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (abc.Awaitable, abc.Coroutine) and arguments:
        annotation = arguments[-1]
    elif origin in _STREAMS + _ASYNC_STREAMS and arguments:
        items, returned = abc.Sequence[arguments[0]], (*arguments, None, None)[2]  # type: ignore[valid-type]
        annotation = items if returned in (None, type(None)) else returned
    needs_more_than_json = any(
        _is_model(kind) or issubclass(kind, (*_SCALARS, tuple)) or _is_numpy(kind)
        for kind in _classes_in(annotation)
    )
    return _decoder(annotation) if needs_more_than_json else _PLAIN


def _decoder(annotation: Any) -> Decoder:
    if any(map(_is_pydantic, _classes_in(annotation))):
        return partial(_validate, sys.modules["pydantic"].TypeAdapter(annotation))
    return partial(_decode, msgspec.json.Decoder(annotation, dec_hook=_from_json_value))


def _decode(decoder: msgspec.json.Decoder[Any], data: bytes) -> Any:
    try:
        return decoder.decode(data)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


def _validate(adapter: Any, data: bytes) -> Any:
    try:
        value = adapter.validate_json(data, by_alias=True, by_name=True)
    except sys.modules["pydantic"].ValidationError as error:
        errors = error.errors()[:_ERRORS_SHOWN]
        problems = (
            f"{one['msg']} - at `{'.'.join(map(str, ('$', *one['loc'])))}`" for one in errors
        )
        raise ValueError("; ".join(problems)) from None
    if _MASK.encode() in data and _has_lost_a_secret(adapter.dump_python(value)):
        raise ValueError("pydantic stores only asterisks for a secret; use a str, or leave it out")
    return value


def _has_lost_a_secret(value: Any) -> bool:
    if isinstance(value, dict | list | tuple | set):
        return any(map(_has_lost_a_secret, value.values() if isinstance(value, dict) else value))
    reveal = getattr(value, "get_secret_value", None)
    return reveal is not None and reveal() in (_MASK, _MASK.encode())


def _from_json_value(kind: Any, value: Any) -> Any:
    kind = typing.get_origin(kind) or kind
    if _is_pydantic(kind):
        return _validate(sys.modules["pydantic"].TypeAdapter(kind), msgspec.json.encode(value))
    if _is_numpy(kind):
        numpy = sys.modules["numpy"]
        return numpy.array(value) if kind is numpy.ndarray else kind(value)
    raise TypeError(f"{kind.__name__} can't be made from JSON")


def _function_behind(function: Any) -> Any:
    while isinstance(function, partial):
        function = function.func
    if inspect.isroutine(function) or inspect.isclass(function) or hasattr(function, "__wrapped__"):
        return function
    return type(function).__call__


def _evaluated(annotation: Any, function: Any) -> Any:
    """Returns the annotation to decode by. It is evaluated if it is a string."""
    if not isinstance(annotation, str):
        return _with_plain_parts(annotation)
    names = getattr(inspect.unwrap(_function_behind(function)), "__globals__", {})
    try:
        reference = annotationlib.ForwardRef(annotation)
        found = reference.evaluate(globals=names, format=annotationlib.Format.FORWARDREF)
    except SyntaxError:  # the string is not a Python expression
        return Any
    return _with_plain_parts(found)


def _with_plain_parts(annotation: Any) -> Any:
    """Puts Any for each name that only the type checker knows, and for Event.

    Only an Event's data is stored.
    """
    if isinstance(annotation, annotationlib.ForwardRef) or annotation is Event:
        return Any
    parts = typing.get_args(annotation)
    plain = tuple(map(_with_plain_parts, parts))
    return annotation if plain == parts else typing.get_origin(annotation)[plain]


def _classes_in(annotation: Any, aliases: tuple[Any, ...] = ()) -> Iterator[type]:
    """Yields the classes that an annotation names, but not the classes of their fields."""
    if isinstance(annotation, typing.TypeAliasType):
        if annotation not in aliases:
            value = annotationlib.call_evaluate_function(
                annotation.evaluate_value, annotationlib.Format.FORWARDREF
            )
            yield from _classes_in(value, (*aliases, annotation))
    elif origin := typing.get_origin(annotation):
        for part in (origin, *typing.get_args(annotation)):
            yield from _classes_in(part, aliases)
    elif inspect.isclass(annotation):
        yield annotation


def _is_model(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) or issubclass(kind, msgspec.Struct) or _is_pydantic(kind)


def _is_pydantic(kind: type) -> bool:
    return hasattr(kind, "__pydantic_validator__")


def _is_numpy(kind: type) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and issubclass(kind, numpy.ndarray | numpy.generic)
