"""ONNX's `Backend` interface. The module itself serves as the backend too.

For example: `outputs = emery.compat.onnx_backend.prepare(model).run(inputs)`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from emery.api.load import load
from emery.api.model import Model
from emery.base.dtypes import F32
from emery.base.errors import BackendError, VariableNotFoundError

__all__ = [
    "Backend",
    "BackendRep",
    "is_compatible",
    "prepare",
    "run_model",
    "run_node",
    "supports_device",
]


class BackendRep(base.BackendRep):
    """A compiled model, as `Backend.prepare` returns it."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._outputs = base.namedtupledict("Outputs", [item.name for item in model.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run on one array, a list of arrays in the model's order, or a dict by name."""
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [item.name for item in self.model.inputs]
            if len(given) > len(names):
                raise VariableNotFoundError(
                    f"the model takes {len(names)} inputs, not {len(given)}"
                )
            inputs = dict(zip(names, given, strict=False))
        feeds = {name: _from_proto(value) for name, value in inputs.items()}
        return self._outputs(*self.model.run(feeds).values())


class Backend(base.Backend):
    """Emery as an ONNX backend.

    Its methods take the keywords of `emery.load`, and ignore others, which ONNX's test runner
    passes.
    """

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **kwargs: Any) -> BackendRep:
        if not cls.supports_device(device):
            raise BackendError(f"Emery runs on the CPU, not on {device!r}")
        options = {name: kwargs[name] for name in load.__kwdefaults__ or () if name in kwargs}
        return BackendRep(load(model, **options))

    @classmethod
    def run_model(
        cls, model: Any, inputs: Any, device: str = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype, tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node. The keyword `opset_version` is for its domain, by default the newest."""
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(filter(None, node.input), inputs, strict=False))
        feeds = {name: _from_proto(value) for name, value in inputs.items()}
        declared = [
            onnx.helper.make_value_info(name, _type_of(feed)) for name, feed in feeds.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        version = kwargs.get("opset_version", onnx.defs.onnx_opset_version())
        model = onnx.helper.make_model(
            onnx.helper.make_graph([node], "node", declared, results),
            opset_imports=[onnx.helper.make_opsetid(node.domain, version)],
        )
        return cls.run_model(model, feeds, device, **kwargs)


def _from_proto(value: Any) -> Any:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _type_of(feed: Any) -> onnx.TypeProto:
    if isinstance(feed, list) and all(isinstance(item, np.ndarray) for item in feed):
        return onnx.helper.make_sequence_type_proto(_type_of(feed[0] if feed else F32.type(0)))
    array = np.asarray(feed)
    return onnx.helper.make_tensor_type_proto(
        onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
    )


is_compatible, supports_device = Backend.is_compatible, Backend.supports_device
prepare, run_model, run_node = Backend.prepare, Backend.run_model, Backend.run_node
