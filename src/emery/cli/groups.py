"""Let a command take a dataclass in the place of options that several commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """The same command, with a parameter for each field of each dataclass that it takes."""

    @functools.wraps(command)
    def flat(**given: Any) -> None:
        _call(command, given)

    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in _leaves(command)]
    flat.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    vars(flat)["__signature__"] = inspect.Signature(parameters)
    return flat


def _leaves(function: Any) -> Iterator[inspect.Parameter]:
    for parameter in inspect.signature(function).parameters.values():
        is_group = dataclasses.is_dataclass(parameter.annotation)
        yield from _leaves(parameter.annotation) if is_group else [parameter]


def _call(function: Any, given: dict[str, Any]) -> Any:
    parameters = inspect.signature(function).parameters.items()
    return function(
        **{
            name: _call(p.annotation, given)
            if dataclasses.is_dataclass(p.annotation)
            else given[name]
            for name, p in parameters
        }
    )
