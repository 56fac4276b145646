"""Option groups: a command takes the options that it shares with others as one dataclass."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command so that each field of its dataclass parameters is a parameter for Typer."""

    @functools.wraps(command)
    def flat(**given: Any) -> None:
        _call(command, given)

    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in _leaves(command)]
    flat.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    vars(flat)["__signature__"] = inspect.Signature(parameters)
    return flat


def _leaves(function: Any) -> Iterator[inspect.Parameter]:
    """Yield a function's parameters, with each dataclass replaced by its fields, recursively."""
    for parameter in inspect.signature(function).parameters.values():
        is_group = dataclasses.is_dataclass(parameter.annotation)
        yield from _leaves(parameter.annotation) if is_group else [parameter]


def _call(function: Any, given: dict[str, Any]) -> Any:
    """Call a function with flat arguments, building the dataclasses that it takes."""
    parameters = inspect.signature(function).parameters.items()
    return function(
        **{
            name: _call(p.annotation, given)
            if dataclasses.is_dataclass(p.annotation)
            else given[name]
            for name, p in parameters
        }
    )
