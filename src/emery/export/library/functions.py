"""All of a library's functions, by their names in C."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from emery.codegen.routine import Routine
from emery.codegen.target import Target
from emery.export.library import contexts
from emery.export.library.cpu import check_cpu
from emery.export.library.entries import entry, in_turn, listing
from emery.export.library.layout import Layout
from emery.export.library.loading import Expected, load_from_file, load_from_memory
from emery.export.library.running import Runner
from emery.export.library.tensors import CallCode, Signature
from emery.export.weights import Weights
from emery.plan.steps import Plan


class Design(NamedTuple):
    """`calls` generates "run", or else "push" and "flush"."""

    plan: Plan
    signature: Signature
    calls: Mapping[str, Callable[[CallCode, Runner], Routine]]
    has_state: bool
    delay: int | None = None


def functions(
    name: str, design: Design, weights: Weights, target: Target
) -> tuple[dict[str, Routine], bytes]:
    """Also returns the header by which they know their weights."""
    base, signature = target.baseline, design.signature
    layout = Layout(base)
    runner = Runner(layout, design.plan, weights.offsets)
    calls = {verb: make(CallCode(layout, signature), runner) for verb, make in design.calls.items()}
    header = weights.header(
        " ".join([name, *target.required_features, *(c.symbol for c in calls.values())])
    )
    expected, cpu = Expected(header, weights.size, weights.checksum), check_cpu(target)
    from_file = contexts.create(layout, cpu, load_from_file(base, expected))
    from_memory = contexts.create(layout, cpu, load_from_memory(base, expected))
    public = {
        "create": entry(base, from_file, 3, lambda to, path, threads: (to, path, 0, threads)),
        "create_from_memory": entry(base, from_memory, 4),
        "fork": entry(base, in_turn(layout, contexts.fork(layout), 1, {}), 2),
        "destroy": contexts.destroy(layout),
        **listing(base, "input", signature.inputs),
        **listing(base, "output", signature.outputs),
    }
    if design.has_state:
        public["reset"] = entry(base, in_turn(layout, contexts.reset(layout), 0, {}), 1)
    for verb, call in calls.items():
        public |= _call_entries(layout, verb, call, bool(signature.inputs))
    return {f"{name}_{suffix}": routine for suffix, routine in public.items()}, header


def _call_entries(layout: Layout, verb: str, call: Routine, has_inputs: bool) -> dict[str, Routine]:
    """The call itself, and its twin that only tells the outputs' sizes."""
    is_flush = verb == "flush"
    needed = {0: "inputs", 1: "outputs"} if has_inputs and not is_flush else {1: "outputs"}
    guarded = in_turn(layout, call, 3, needed)

    def made(only_sizes: int) -> Routine:
        if is_flush:
            return entry(layout.target, guarded, 2, lambda on, out: (on, 0, out, only_sizes))
        return entry(layout.target, guarded, 3, lambda *given: (*given, only_sizes))

    return {verb: made(0), "flush_sizes" if is_flush else "output_sizes": made(1)}
