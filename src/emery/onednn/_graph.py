"""A graph of operations, and the partitions that oneDNN cuts it into."""

from collections.abc import Iterable
from ctypes import c_uint8, c_void_p
from typing import Self

from emery.base.errors import ModelError
from emery.base.toposort import topological_order
from emery.onednn._enums import CPU_ENGINE, MathMode, Policy
from emery.onednn._library import Handle, ask, ask_list, call
from emery.onednn._op import Op
from emery.onednn._partition import Partition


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
        topological_order(self._reads, self._producers_for)  # The library never ends on a cycle.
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
