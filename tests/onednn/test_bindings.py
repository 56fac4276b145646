"""The oneDNN bindings, against the real library."""

import copy
import gc
import re
import shutil
import subprocess
from ctypes import sizeof
from pathlib import Path

import numpy as np
import pytest

import emery
from emery import onednn
from emery.onednn import Engine, Graph, LogicalTensor, Op, OpKind, Stream, Tensor, _enums
from emery.onednn._library import library_path
from emery.onednn._logical_tensor import MAX_NDIMS, UNKNOWN_DIM, UNKNOWN_NDIMS, LogicalTensorStruct
from emery.onednn._partition import InplacePair
from tests.support.net import floats, small_integers
from tests.support.onednn import needs_onednn
from tests.support.process import run_python

pytestmark = needs_onednn

F32 = np.float32


def with_dims(number, *dims, layout="strided"):
    """An f32 logical tensor with these dims."""
    return LogicalTensor.new_with_dims(number, F32, dims, layout, "variable")


def unknown(number, ndims=None, layout="strided"):
    """An f32 logical tensor whose sizes are unknown."""
    return LogicalTensor.create(number, F32, ndims, layout, "variable")


def test_numbers_and_structures_match_the_librarys_headers(tmp_path):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler to read the headers")
    include = Path(library_path()).parent.parent / "include"
    headers = "".join(path.read_text() for path in (include / "oneapi/dnnl").glob("*_types.h"))
    c_types = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "float64": "f64"}
    c_types |= {"int32": "s32", "int8": "s8", "uint8": "u8", "int64": "s64", "bool": "boolean"}
    c_types |= {"float8_e5m2": "f8_e5m2", "float8_e4m3fn": "f8_e4m3"}
    enums = {
        "graph_op": OpKind,
        "graph_layout_type": onednn.Layout,
        "graph_tensor_property": onednn.Property,
        "graph_partition_policy": onednn.Policy,
        "fpmath_mode": _enums.MathMode,
    }
    numbers = {
        **{f"dnnl_{prefix}_{item}": item.code for prefix, enum in enums.items() for item in enum},
        **{f"dnnl_graph_op_attr_{name}": code for name, (code, *_) in _enums.ATTRIBUTES.items()},
        **{f"dnnl_{name}": code for code, name in enumerate(_enums.STATUSES)},
        **{f"dnnl_{c_types[name]}": code for name, code in _enums.DATA_TYPES.items()},
        "dnnl_cpu": _enums.CPU_ENGINE,
        "dnnl_stream_in_order": _enums.IN_ORDER_STREAM,
        "DNNL_MAX_NDIMS": MAX_NDIMS,
        "DNNL_GRAPH_UNKNOWN_NDIMS": UNKNOWN_NDIMS,
    }
    present = {name: code for name, code in numbers.items() if re.search(rf"\b{name}\b", headers)}
    too_new = [name for name, added in _enums.ADDED_IN.items() if onednn.version() < added]
    for absent in numbers.keys() - present.keys():
        assert any(absent.endswith(c_types.get(name, name)) for name in too_new)
    present["DNNL_GRAPH_UNKNOWN_DIM + 1"] = UNKNOWN_DIM + 1
    for c_name, struct in (("logical_tensor", LogicalTensorStruct), ("inplace_pair", InplacePair)):
        present[f"sizeof(dnnl_graph_{c_name}_t)"] = sizeof(struct)
        for field, _ in struct._fields_:
            present[f"offsetof(dnnl_graph_{c_name}_t, {field})"] = getattr(struct, field).offset
    checks = (f'_Static_assert({name} == {value}, "{name}");' for name, value in present.items())
    (tmp_path / "check.c").write_text("\n".join(['#include "oneapi/dnnl/dnnl_graph.h"', *checks]))
    command = ["cc", "-fsyntax-only", "-I", include, tmp_path / "check.c"]
    assert subprocess.run(command, capture_output=True, text=True).stderr == ""


def test_logical_tensors():
    tensor = LogicalTensor.new_with_dims(7, F32, [2, 3], onednn.Layout.strided, "constant")
    assert (tensor.id, tensor.dtype, tensor.layout, tensor.property) == (
        7,
        F32,
        "strided",
        "constant",
    )
    assert (tensor.get_dims(), tensor.get_strides(), tensor.get_mem_size()) == ((2, 3), (3, 1), 24)
    assert tensor == LogicalTensor.new_with_strides(7, F32, (2, 3), (3, 1), "constant")
    assert tensor != LogicalTensor.new_with_strides(7, F32, (2, 3), (1, 2), "constant")
    assert LogicalTensor.create(2**64 - 1, np.int8, 2, "any", "undef").get_dims() == (None, None)
    assert LogicalTensor.create(1, None, -1, "undef", "undef").get_dims() is None
    assert with_dims(1, 4, -1, None, 0).get_dims() == (4, None, None, 0)
    assert (with_dims(1).get_dims(), with_dims(1).get_mem_size()) == ((), 4)
    assert with_dims(1, *[1] * 12).ndims == 12


def linear_relu(policy="fusion"):
    """The partitions of `relu(a @ b.T)`. Its inputs have the ids 0 and 1, and its output 3."""
    a, b, product, result = unknown(0, 2), unknown(1, 2), unknown(2), unknown(3)
    graph = Graph().add_op(Op(10, "MatMul", [a, b], [product], transpose_b=True))
    graph.add_op(Op(11, OpKind.relu, name="act").add_input(product).add_output(result))
    return graph.finalize().get_partitions(policy)


def run_partitions(partitions, arrays):
    """Run the partitions on arrays keyed by tensor id, and add their outputs to `arrays`."""
    engine = Engine()
    for partition in partitions:
        ports = partition.get_input_ports()
        inputs = [LogicalTensor.new_with_dims(p.id, p.dtype, arrays[p.id].shape) for p in ports]
        compiled = partition.compile(inputs[::-1], partition.get_output_ports(), engine)
        compiled_outputs = (
            compiled.query_logical_tensor(p.id) for p in partition.get_output_ports()
        )
        outputs = [Tensor(tensor, engine) for tensor in compiled_outputs]
        compiled.execute(Stream(engine), [Tensor(t, engine, arrays[t.id]) for t in inputs], outputs)
        arrays |= {tensor.id: tensor.array for tensor in outputs}
    return arrays


@pytest.mark.parametrize(("policy", "ops"), [("fusion", [[10, 11]]), ("debug", [[10], [11]])])
def test_partitions_infer_shapes_and_run(policy, ops):
    partitions, a, b = linear_relu(policy), small_integers(5, 3), small_integers(4, 3)
    assert [sorted(partition.get_ops()) for partition in partitions] == ops
    assert all(partition.is_supported() for partition in partitions)
    np.testing.assert_array_equal(
        run_partitions(partitions, {0: a, 1: b})[3], np.maximum(a @ b.T, 0)
    )


def one_op(kind, *arrays, result=F32, **attributes):
    """Run a graph of one op on the arrays, and return its output."""
    inputs = [LogicalTensor.new_with_dims(i, a.dtype, a.shape) for i, a in enumerate(arrays)]
    output = LogicalTensor.create(99, result, None, "strided")
    partitions = Graph([Op(0, kind, inputs, [output], **attributes)]).finalize().get_partitions()
    return run_partitions(partitions, dict(enumerate(arrays)))[99]


def test_attributes_of_every_type():
    x, w = small_integers(1, 4, 5), small_integers(6, 2, 2)
    window = {"strides": [2], "dilations": [1], "pads_begin": [1], "pads_end": [0], "groups": 2}
    result = one_op("convolution", x, w, **window, data_format="NCX", weights_format="OIX")
    np.testing.assert_array_equal(
        result, emery.functional.conv(x, w, strides=[2], pads=[1, 0], group=2)
    )
    np.testing.assert_array_equal(one_op("clamp", x, min=-1, max=1.5), x.clip(-1, 1.5))
    np.testing.assert_array_equal(
        one_op("quantize", x, result=np.int8, scales=[0.5], zps=[1]), 2 * x + 1
    )


def test_a_backward_op():
    x, gradient = floats(3, 4), floats(3, 4, seed=1)
    result = one_op("ReLUBackward", x, gradient, use_dst=False)
    np.testing.assert_array_equal(result, np.where(x > 0, gradient, 0))


@pytest.mark.parametrize("kind", OpKind)
def test_an_op_of_every_kind_is_accepted_or_refused(kind):
    if onednn.version() < _enums.ADDED_IN.get(kind, ()):
        with pytest.raises(emery.BackendError, match="needs oneDNN 3"):
            Op(0, kind)
        return
    op = Op(0, kind, [with_dims(0, 2, 3)], [unknown(1)])
    assert op.kind == kind
    try:
        (partition,) = Graph([op]).finalize().get_partitions()
    except onednn.StatusError as error:
        assert error.status == "invalid_graph_op"
    else:
        assert partition.get_ops() == [0]


def test_an_opaque_layout_passes_from_one_partition_to_the_next():
    engine, x, w = Engine(), small_integers(1, 16, 6, 6), small_integers(16, 16, 1, 1)
    window = {"strides": [1, 1], "dilations": [1, 1], "pads_begin": [0, 0], "pads_end": [0, 0]}
    inputs = [with_dims(0, *x.shape), with_dims(1, *w.shape)]
    ops = [
        Op(
            0,
            "convolution",
            inputs,
            [unknown(2, 4)],
            **window,
            data_format="NCX",
            weights_format="OIX",
        ),
        Op(1, "abs", [unknown(2, 4)], [unknown(3, 4)]),
    ]
    first, second = Graph(ops).finalize().get_partitions("debug")
    convolve = first.compile(inputs, [unknown(2, 4, "any")], engine)
    middle = Tensor(convolve.query_logical_tensor(2), engine)
    assert middle.logical_tensor.layout in ("opaque", "strided")
    finish = second.compile([middle.logical_tensor], [unknown(3, 4)], engine)
    result = Tensor(finish.query_logical_tensor(3), engine)
    convolve.execute(Stream(engine), map(Tensor, inputs, [engine] * 2, (x, w)), [middle])
    finish.execute(Stream(engine), [middle], [result])
    np.testing.assert_array_equal(result.array, np.abs(emery.functional.conv(x, w)))


def test_inplace_ports():
    engine, arrays = Engine(), [small_integers(8, 8, seed=seed) for seed in range(3)]
    a, b, residual, product, total = (with_dims(number, 8, 8) for number in range(5))
    ops = [Op(0, "matmul", [a, b], [product]), Op(1, "add", [product, residual], [total])]
    (partition,) = Graph(ops).finalize().get_partitions()
    compiled = partition.compile([a, b, residual], [total], engine)
    assert compiled.get_inplace_ports() == [(residual.id, total.id)]
    expected = arrays[0] @ arrays[1] + arrays[2]
    tensors = map(Tensor, (a, b, residual), [engine] * 3, arrays)
    compiled.execute(Stream(engine), tensors, [Tensor(total, engine, arrays[2])])
    np.testing.assert_array_equal(arrays[2], expected)


def test_handles_are_freed_after_what_depends_on_them(monkeypatch):
    gc.collect()
    freed, call = [], onednn._library.call
    monkeypatch.setattr(
        "emery.onednn._library.call",
        lambda name, *args: (freed.append(name) if "destroy" in name else None, call(name, *args)),
    )
    engine, a, b = Engine(), with_dims(0, 1, 2), with_dims(1, 1, 2)
    compiled = linear_relu()[0].compile([a, b], [unknown(3)], engine)
    result, stream = Tensor(compiled.query_logical_tensor(3), engine), Stream(engine)
    inputs = [Tensor(tensor, engine, np.ones((1, 2), F32)) for tensor in (a, b)]
    del engine
    gc.collect()
    assert freed == ["graph_op_destroy"] * 2
    compiled.execute(stream, inputs, [result])
    array = result.array
    del stream, inputs, result, compiled
    gc.collect()
    assert array.tolist() == [[2]]
    order = [name.removeprefix("graph_").removesuffix("_destroy") for name in freed[2:]]
    assert order[:5] == ["stream", "tensor", "tensor", "tensor", "compiled_partition"]
    assert order[5:] == ["partition", "graph"]


def compile_linear(*inputs):
    return linear_relu()[0].compile(
        inputs or [with_dims(0, 2, 3), with_dims(1, 4, 3)], [unknown(3)], Engine()
    )


def execute(*tensors):
    engine = Engine()
    *inputs, output = (t if isinstance(t, Tensor) else Tensor(t, engine) for t in tensors)
    compile_linear().execute(Stream(engine), inputs, [output])


def relu(number=0):
    return Op(number, "relu", [unknown(0)], [unknown(1)])


def partition_twice():
    graph = Graph([relu()]).finalize()
    assert len(graph.get_partitions()) == len(graph.get_partitions()) == 1
    graph.get_partitions("debug")


def read_only_output():
    frozen = np.frombuffer(bytes(32), F32).reshape(2, 4)
    execute(with_dims(0, 2, 3), with_dims(1, 4, 3), Tensor(with_dims(3, 2, 4), Engine(), frozen))


def wildcard():
    return Graph([Op(0, "wildcard", [unknown(0)], [unknown(1)])]).finalize().get_partitions()[0]


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: unknown(0, 13), emery.LimitError, "at most 12"),
        (lambda: with_dims(0, *[1] * 13), emery.LimitError, "at most 12"),
        (lambda: with_dims(0, -2), emery.DimensionMismatchError, "negative"),
        (lambda: with_dims(0, 1.5), emery.DimensionMismatchError, "whole"),
        (lambda: with_dims(0, 2**40, 2**40).get_mem_size(), emery.LimitError, "bytes"),
        (lambda: with_dims(-1, 2), emery.ModelError, "id"),
        (lambda: unknown(0, layout="stride"), emery.ModelError, "did you mean 'strided'"),
        (lambda: LogicalTensor.create(0, np.uint16), emery.DtypeMismatchError, "uint16"),
        (lambda: unknown(0, 2).get_mem_size(), emery.DimensionMismatchError, "not known"),
        (lambda: Op(0, "convolve"), emery.ModelError, "did you mean 'convolution'"),
        (lambda: Op(0, "relu", name="a\0"), emery.ModelError, "NUL"),
        (lambda: Op(0, "relu", [np.zeros(2)]), emery.ModelError, "LogicalTensor"),
        (lambda: relu().set_attr("stride", [1]), emery.ModelError, "did you mean 'strides'"),
        (lambda: relu().set_attr("strides", 1), emery.ModelError, "list of s64"),
        (lambda: relu().set_attr("strides", [0]), emery.ModelError, "positive"),
        (lambda: relu().set_attr("alpha", "1"), emery.ModelError, "f32"),
        (
            lambda: Graph([Op(0, "matmul", [unknown(0)], [unknown(1)])]),
            onednn.StatusError,
            "invalid_graph_op",
        ),
        (lambda: Graph([relu(), relu()]), emery.ModelError, "already has"),
        (lambda: Graph([relu()]).get_partitions(), emery.ModelError, "finalize"),
        (lambda: Graph([relu()]).finalize().add_op(relu(1)), emery.ModelError, "finalized"),
        (
            lambda: Graph([relu(), Op(1, "relu", [unknown(1)], [unknown(0)])]).finalize(),
            emery.Error,
            "cycle",
        ),
        (lambda: Graph([relu(), relu(1)]).finalize(), emery.Error, "two ops"),
        (partition_twice, emery.ModelError, "policy fusion"),
        (lambda: wildcard().compile([], [], Engine()), emery.BackendError, "does not support"),
        (lambda: compile_linear(with_dims(0, 2, 3)), emery.VariableNotFoundError, r"\[0, 1\]"),
        (
            lambda: compile_linear(with_dims(0, 2, 3), unknown(1, 2)),
            emery.DimensionMismatchError,
            "not known",
        ),
        (
            lambda: compile_linear(with_dims(0, 2, 3), with_dims(1, 4, 5)),
            onednn.StatusError,
            "invalid_shape",
        ),
        (lambda: compile_linear().query_logical_tensor(2), emery.VariableNotFoundError, "not 2"),
        (
            lambda: Tensor(with_dims(0, 2), Engine(), np.zeros(2)),
            emery.DtypeMismatchError,
            "float64",
        ),
        (
            lambda: Tensor(with_dims(0, 2), Engine(), floats(1)),
            emery.DimensionMismatchError,
            "shape",
        ),
        (
            lambda: Tensor(with_dims(0, 2), Engine(), floats(4)[::2]),
            emery.DimensionMismatchError,
            "strides",
        ),
        (lambda: Tensor(with_dims(0, 2), None), emery.ModelError, "Engine"),
        (lambda: Tensor(with_dims(0, 2, layout="opaque"), Engine()), emery.Error, "opaque"),
        (
            lambda: execute(with_dims(0, 2, 3), with_dims(3, 2, 4)),
            emery.VariableNotFoundError,
            "inputs",
        ),
        (
            lambda: execute(with_dims(0, 1, 3), with_dims(1, 4, 3), with_dims(3, 2, 4)),
            emery.DimensionMismatchError,
            "compiled for",
        ),
        (read_only_output, emery.ModelError, "read-only"),
        (lambda: Engine("gpu"), emery.BackendError, "'gpu'"),
        (lambda: Engine("cpu", 5), onednn.StatusError, "invalid_arguments"),
        (lambda: copy.copy(Engine()), TypeError, "cannot be copied"),
    ],
)
def test_a_mistake_is_an_exception(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_the_interpreter_exits_with_handles_alive():
    source = "from tests.onednn.test_bindings import *; kept = compile_linear(), Stream(Engine())"
    assert run_python(source) == ""


def test_engines_are_interchangeable():
    source = """
        from tests.onednn.test_bindings import *

        inputs = [with_dims(0, 2, 3), with_dims(1, 4, 3)]
        tensors = [Tensor(t, Engine(), np.ones(t.get_dims(), F32)) for t in inputs]
        result = Tensor(with_dims(3, 2, 4), Engine())
        compile_linear().execute(Stream(Engine()), tensors, [result])
        print(result.array.sum())
    """
    assert run_python(source) == "24.0"


def test_partitions_are_freed_while_the_threads_that_ran_them_end():
    source = """
        import threading
        from tests.onednn.test_bindings import *

        onednn._library.call("graph_set_compiled_partition_cache_capacity", 0)
        engine, partition = Engine(), linear_relu()[0]
        inputs = [with_dims(0, 2, 3), with_dims(1, 4, 3)]
        tensors = [Tensor(t, engine, np.ones(t.get_dims(), F32)) for t in inputs]
        together, sums = threading.Barrier(4), []

        def work():
            stream, result = Stream(engine), Tensor(with_dims(3, 2, 4), engine)
            for each in compiled:
                each.execute(stream, tensors, [result])
            sums.append(float(result.array.sum()))
            together.wait()

        for _ in range(40):
            compiled = [partition.compile(inputs, [unknown(3)], engine) for _ in range(50)]
            threads = [threading.Thread(target=work) for _ in range(4)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            compiled.clear()
        print(len(sums), set(sums), threading.active_count() <= 5)
    """
    assert run_python(source) == "160 {24.0} True"


def test_a_thread_executes_after_the_main_thread_has_ended():
    source = """
        import threading
        from tests.onednn.test_bindings import *

        def work():
            threading.main_thread().join()
            execute(with_dims(0, 2, 3), with_dims(1, 4, 3), with_dims(3, 2, 4))
            print("executed")

        threading.Thread(target=work).start()
    """
    assert run_python(source) == "executed"
