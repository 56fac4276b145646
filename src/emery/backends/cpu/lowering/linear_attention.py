"""Lower LinearAttention."""

from emery.backends.cpu.kernels.elementwise import Elementwise
from emery.backends.cpu.kernels.formula import Formula, Instruction, Leaf
from emery.backends.cpu.kernels.linear_attention import LinearAttention, Strides
from emery.backends.cpu.lowering.registry import lowers
from emery.backends.cpu.plan_builder import PlanBuilder
from emery.base import dim
from emery.base.dim import Size
from emery.base.dtypes import F32
from emery.ir.graph import Node
from emery.plan.views import Buffer, View


def _head_counts(node: Node) -> tuple[int, int, int]:
    """The counts of states, and of how many of them share a query and a key."""
    attributes = node.attributes
    heads = attributes["v_num_heads"] or attributes["kv_num_heads"]
    return heads, max(heads // attributes["q_num_heads"], 1), heads // attributes["kv_num_heads"]


def _has_kernel(node: Node) -> bool:
    _, *sharing = _head_counts(node)
    has_scale = node.attributes["scale"] or isinstance(node.outputs[1].shape[2], int)
    is_f32 = all(value.dtype == F32 for value in node.outputs)
    return is_f32 and bool(has_scale) and len({*sharing} - {1}) < 2


@lowers("LinearAttention", when=_has_kernel)
def _linear_attention(builder: PlanBuilder, node: Node) -> None:
    heads, per_query, per_key = _head_counts(node)
    group, queries = max(per_query, per_key), max(node.attributes["q_num_heads"] // heads, 1)
    (batch, length, _), (key_size, value_size) = node.output.shape, node.outputs[1].shape[2:]
    query, key, value, initial, decay, rate = (
        x and builder.contiguous_rows(builder.view(x)) for x in map(node.optional_input, range(6))
    )
    output, final, *states = map(builder.allocate, node.outputs)
    operands: dict[str, tuple[View, Strides]] = {}

    def add(name: str, view: View | None, head: Size, row: Size, sharing: int = 1) -> None:
        """Add an operand of [batch][time][...], in which `sharing` heads have the same data."""
        if view:
            by_head = (head, 0) if sharing > 1 else (head * group, head)
            operands[name] = view, (view.strides[0], *by_head, view.strides[1], row)

    add("query", query, queries * key_size, 1, per_query)
    add("key", key, key_size, 1, per_key)
    add("value", value, value_size, 0)
    add("output", output, queries * value_size, value_size)
    for name, state in zip(("initial", "final", "states"), (initial, final, *states), strict=False):
        if state:
            add(name, state, state.strides[-3], state.strides[-2])
    if decay:
        per_head = decay.shape[2] // heads
        add("decay", _exponentials(builder, decay), per_head, dim.minimum(per_head - 1, 1))
    if rate:
        add("rate", rate, dim.minimum(rate.shape[2] - 1, 1), 0)
    scale = node.attributes["scale"] or max(dim.evaluate(key_size, {}), 1) ** -0.5
    strides = tuple((name, strides) for name, (_, strides) in operands.items())
    shape = (batch, heads // group, group)
    spec = LinearAttention(shape, length, key_size, value_size, queries, strides, scale)
    flops = 2 * (2 + queries) * length * node.outputs[1].size
    builder.add_kernel(spec, [view for view, _ in operands.values()], flops=flops)


def _exponentials(builder: PlanBuilder, x: View) -> View:
    result = Buffer(F32, x.shape).view
    instructions = (Instruction(Leaf.OPERAND, F32, payload=0), Instruction("Exp", F32, (0,), ()))
    spec = Elementwise(x.shape, Formula(instructions, (x.access, result.access)))
    builder.add_kernel(spec, [x, result], "decay")
    return result
