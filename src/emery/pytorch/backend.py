"""The function behind `torch.compile(module, backend="emery")`, and its fallback to PyTorch."""

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from emery.base.errors import BackendError, check_choice
from emery.base.extras import requiring_extra
from emery.runtime.options import available_precision, choose_options

with requiring_extra("torch"):
    from torch import fx

    from emery.formats.pytorch import first_cause
    from emery.pytorch.captured_graph import CapturedGraph, UnsupportedGraphError
    from emery.pytorch.compiled_graph import CompiledGraph

_DEFAULT_OPTIONS = {"precision": "f32", "freezing": False}


def compile_graph(
    module: fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Return a function that runs a graph in Emery if it can, and otherwise in PyTorch.

    `mode` is ignored: its values choose among Inductor's strategies.
    """
    precision, is_frozen = _read_options(options or {})
    # Dynamo calls this from an object that stands for one `torch.compile`, with all its graphs.
    owner = sys._getframe(1).f_locals.get("self", module)
    given_reasons = getattr(owner, "__dict__", {}).setdefault("_emery_fallback_reasons", set())

    def warn(reason: str) -> None:
        if reason not in given_reasons:
            given_reasons.add(reason)
            warnings.warn(f"Emery leaves a graph to PyTorch, because {reason}", stacklevel=2)

    compiled, refusal = None, None
    try:
        graph = CapturedGraph(module, examples)
        # A graph that only makes views and numbers has nothing for Emery to do.
        compiled = CompiledGraph(graph, precision, not is_frozen) if graph.computed else None
    except Exception as error:
        refusal = _reason(error)

    def run(*arguments: Any) -> Any:
        reason = refusal
        if compiled:
            try:
                return compiled(*arguments)
            except Exception as error:
                reason = _reason(error)
        # If the arguments are at fault, this raises the error that the caller knows.
        results = module(*arguments)
        if reason:
            warn(reason)
        return results

    return run


def _read_options(options: Mapping[str, Any]) -> tuple[str, bool]:
    for name in options:
        check_choice("option", name, _DEFAULT_OPTIONS)
    precision, freezing = ({**_DEFAULT_OPTIONS, **options}[name] for name in _DEFAULT_OPTIONS)
    if not isinstance(freezing, bool):
        raise BackendError(f"the option 'freezing' must be True or False, not {freezing!r}")
    return available_precision(precision, choose_options("native", None)), freezing


def _reason(error: Exception) -> str:
    if isinstance(error, UnsupportedGraphError):
        return str(error)
    return f"of this {type(error).__name__}: {first_cause(error)}"
