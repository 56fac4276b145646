"""A graph of operations, and the partitions that oneDNN cuts it into."""

from collections.abc import Iterable
from ctypes import c_size_t, c_uint8, c_void_p
from typing import Self

from emery.base.errors import ModelError
from emery.base.order import dependencies_first
from emery.onednn._enums import CPU_ENGINE, MathMode, Policy
from emery.onednn._execution import CompiledPartition, Engine
from emery.onednn._library import Handle, ask, ask_list, call
from emery.onednn._logical_tensor import LogicalTensor, Struct
from emery.onednn._op import Op


class Graph(Handle):
    """For the CPU. `fpmath_mode` allows f32 to be computed as `bf16`, `f16`, `tf32` or `any`."""

    def __init__(self, ops: Iterable[Op] = (), *, fpmath_mode: str = "strict") -> None:
        mode = MathMode(fpmath_mode).code
        self._create("graph_graph", "graph_graph_create_with_fpmath_mode", CPU_ENGINE, mode)
        self._reads: dict[int, tuple[int, ...]] = {}  # Each op's inputs.
        self._producers: dict[int, int] = {}
        self._policy: Policy | None = None
        for op in ops:
            self.add_op(op)

    def add_op(self, op: Op) -> Self:
        """The graph takes a copy of `op` as it is now."""
        if not isinstance(op, Op):
            raise ModelError(f"an Op is needed, not {type(op).__name__}")
        if self.is_finalized():
            raise ModelError(f"{op} cannot be added to a finalized graph")
        if op.id in self._reads:  # The library would drop it in silence.
            raise ModelError(f"the graph already has an op with the id of {op}")
        for number in self._producers.keys() & op._output_ids:
            raise ModelError(f"two ops produce the tensor {number}; the second is {op}")
        doing = f"add {op}, whose inputs, outputs and attributes must fit its kind"
        call("graph_add_op", self._handle, op._handle, doing=doing)
        self._reads[op.id] = tuple(op._input_ids)
        self._producers |= dict.fromkeys(op._output_ids, op.id)
        return self

    def finalize(self) -> Self:
        dependencies_first(self._reads, self._producers_for)  # The library never ends on a cycle.
        call("graph_graph_finalize", self._handle, doing="finalize the graph")
        return self

    def is_finalized(self) -> bool:
        return bool(ask("graph_graph_is_finalized", c_uint8, self._handle))

    def get_partitions(self, policy: Policy | str = "fusion") -> list["Partition"]:
        """In an order in which they can run. The policy `debug` gives each op its own."""
        if not self.is_finalized():
            raise ModelError("finalize the graph before asking for its partitions")
        if self._policy is None:
            call("graph_graph_filter", self._handle, Policy(policy).code, doing="cut the graph")
            self._policy = Policy(policy)
        elif self._policy != Policy(policy):
            raise ModelError(f"the graph has been cut by the policy {self._policy}; make a new one")
        names = "graph_graph_get_partition_num", "graph_graph_get_partitions"
        return [Partition(handle, self) for handle in ask_list(*names, c_void_p, self._handle)]

    def _producers_for(self, op_id: int) -> list[int]:
        return [self._producers[read] for read in self._reads[op_id] if read in self._producers]


class Partition(Handle):
    """Ops that run as one. `Graph.get_partitions` makes these."""

    def __init__(self, handle: int, graph: Graph) -> None:
        self._own("graph_partition", c_void_p(handle), graph)
        self.id: int = ask("graph_partition_get_id", c_size_t, self._handle)

    def is_supported(self) -> bool:
        return bool(ask("graph_partition_is_supported", c_uint8, self._handle))

    def get_ops(self) -> list[int]:
        """The ids of its ops."""
        names = "graph_partition_get_op_num", "graph_partition_get_ops"
        return list(ask_list(*names, c_size_t, self._handle))

    def get_input_ports(self) -> list[LogicalTensor]:
        return self._ports("input")

    def get_output_ports(self) -> list[LogicalTensor]:
        return self._ports("output")

    def compile(
        self, inputs: Iterable[LogicalTensor], outputs: Iterable[LogicalTensor], engine: Engine
    ) -> CompiledPartition:
        """Tensors are matched to ports by id. Outputs may leave sizes and layouts to oneDNN."""
        return CompiledPartition(self, inputs, outputs, engine)

    def __repr__(self) -> str:
        return f"Partition({self.id}, ops {self.get_ops()})"

    def _ports(self, side: str) -> list[LogicalTensor]:
        name = f"graph_partition_get_{side}_ports"
        return list(map(LogicalTensor, ask_list(f"{name}_num", name, Struct, self._handle)))
