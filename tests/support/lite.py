"""Write small TFLite models, and run them with LiteRT's reference kernels."""

import flatbuffers
import numpy as np
from ai_edge_litert import interpreter
from ai_edge_litert import schema_py_generated as schema


class Lite:
    """One subgraph. Those that `subgraph` makes belong to the same model."""

    def __init__(self, model=None):
        self.model = model or table("Model", version=3, buffers=[schema.BufferT()])
        for field in ("subgraphs", "operatorCodes", "signatureDefs"):
            setattr(self.model, field, getattr(self.model, field) or [])
        self.number = len(self.model.subgraphs)
        self.graph = table("SubGraph", tensors=[], inputs=[], outputs=[], operators=[])
        self.model.subgraphs.append(self.graph)

    def subgraph(self):
        return Lite(self.model)

    def tensor(self, dtype=np.float32, shape=(), levels=None, data=None, **fields):
        """`levels` are the scales, the zero point, and the axis if there are several scales."""
        name = dtype if isinstance(dtype, str) else np.dtype(dtype).name.upper()
        fields.setdefault("name", f"t{len(self.graph.tensors)}")
        tensor = table("Tensor", type=getattr(schema.TensorType, name), **fields)
        tensor.shape = [1 if size == -1 else size for size in shape]
        tensor.shapeSignature = list(shape) if -1 in shape else None
        if levels:
            scales, zero, *axis = np.ravel(levels[0]), *levels[1:]
            tensor.quantization = table(
                "QuantizationParameters",
                scale=scales.tolist(),
                zeroPoint=[zero] * len(scales),
                quantizedDimension=sum(axis),
            )
        if data is not None:
            tensor.buffer = len(self.model.buffers)
            self.model.buffers.append(table("Buffer", data=np.frombuffer(data.tobytes(), np.uint8)))
        self.graph.tensors.append(tensor)
        return Index(len(self.graph.tensors) - 1)

    def input(self, name, shape, dtype=np.float32, levels=None):
        self.graph.inputs.append(self.tensor(dtype, shape, levels, name=name))
        return self.graph.inputs[-1]

    def constant(self, value, levels=None):
        array = np.asarray(value)
        if not isinstance(value, np.ndarray | np.generic):
            array = array.astype(np.float32 if array.dtype.kind == "f" else np.int32)
        return self.tensor(array.dtype, array.shape, levels, array)

    def op(self, kind, *inputs, options=None, dtypes=(np.float32,), levels=None, custom=None):
        number = getattr(schema.BuiltinOperator, "CUSTOM" if custom else kind)
        code = table("OperatorCode", builtinCode=number, deprecatedBuiltinCode=min(number, 127))
        code.version = 2 if kind == "BROADCAST_TO" else 1  # LiteRT has dropped its first.
        self.model.operatorCodes.append(code)
        operator = table("Operator", opcodeIndex=len(self.model.operatorCodes) - 1)
        if custom:
            code.customCode, operator.customOptions = kind, list(custom)
        operator.inputs = [
            -1 if x is None else x if isinstance(x, Index) else self.constant(x) for x in inputs
        ]
        operator.outputs = [self.tensor(dtype, levels=levels) for dtype in dtypes]
        if options:
            operator.builtinOptions = options
            operator.builtinOptionsType = getattr(
                schema.BuiltinOptions, type(options).__name__[:-1]
            )
        self.graph.operators.append(operator)
        return operator.outputs[0] if len(dtypes) == 1 else operator.outputs

    def gives(self, *outputs):
        self.graph.outputs = list(outputs)
        return self

    def sign(self, key, inputs, outputs):
        inputs, outputs = (
            [table("TensorMap", name=name, tensorIndex=at) for name, at in side.items()]
            for side in (inputs, outputs)
        )
        fields = {"inputs": inputs, "outputs": outputs, "subgraphIndex": self.number}
        self.model.signatureDefs.append(table("SignatureDef", signatureKey=key, **fields))

    def file(self):
        return packed(self.model)


def packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


class Index(int):
    """A tensor, and not a constant."""


def table(kind, **fields):
    made = getattr(schema, f"{kind}T")()
    for name, value in fields.items():
        assert hasattr(made, name), name
        setattr(made, name, value)
    return made


def options(kind, **fields):
    return table(f"{kind}Options", **fields)


def litert(contents, reference=True):
    """A function of the inputs, in order, that gives the outputs. It keeps its variables."""
    kinds = interpreter.OpResolverType
    peer = interpreter.Interpreter(
        model_content=contents,
        experimental_op_resolver_type=kinds.BUILTIN_REF if reference else kinds.AUTO,
    )
    peer.allocate_tensors()

    def run(*arrays):
        for item, array in zip(peer.get_input_details(), arrays, strict=True):
            if tuple(item["shape"]) != array.shape:
                peer.resize_tensor_input(item["index"], array.shape)
                peer.allocate_tensors()
        for item, array in zip(peer.get_input_details(), arrays, strict=True):
            peer.set_tensor(item["index"], array)
        peer.invoke()
        return {item["name"]: peer.get_tensor(item["index"]) for item in peer.get_output_details()}

    return run
