"""Walk the stand-in and the real onnxruntime side by side: names, signatures, feeds and errors."""

import inspect
import re
from enum import Enum

import numpy as np
import onnx.parser
import onnxruntime as real
import pytest

import emery.compat.onnxruntime as own
from emery.compat.onnxruntime._omissions import REASONS


def public_names(owner):
    return [name for name in dir(owner) if not name.startswith("_")]


def walk():
    """Yield the name and the value of all that the real package and its classes have."""
    for name in public_names(real):
        if inspect.ismodule(value := getattr(real, name)) and name not in REASONS:
            continue
        yield name, value
        if isinstance(value, type) and name not in REASONS and not hasattr(value, "__members__"):
            yield from ((f"{name}.{n}", getattr(value, n)) for n in public_names(value))


REAL = dict(walk())


def find(name):
    owner, _, member = name.rpartition(".")
    cls = getattr(own, owner) if owner else own
    fields = getattr(cls, "__dataclass_fields__", {})
    return fields[member] if member in fields else getattr(cls, member)


def parameters(function):
    """The names and defaults of a function's parameters. None is for a positional-only name."""
    if inspect.isfunction(function) or inspect.ismethod(function):
        return [
            (None if p.kind == p.POSITIONAL_ONLY or p.name == "self" else p.name, p.default)
            for p in inspect.signature(function).parameters.values()
        ]
    line = function.__doc__.splitlines()[0]  # pybind11 writes the signature there.
    return [
        (
            None if re.fullmatch(r"self|arg\d+", name) else name,
            int(default) if default else inspect.Parameter.empty,
        )
        for name, default in re.findall(r"[( ](\w+): [^:=]*?(?: = (\d+))?(?=, \w+: |\) ->)", line)
    ]


def test_every_public_name_is_there_or_explains_why_not():
    assert REASONS.keys() <= REAL.keys()
    for name in REAL.keys() - REASONS.keys():
        find(name)
    for name, reason in REASONS.items():
        with pytest.raises(AttributeError, match=re.escape(f"`{name}`: {reason}")):
            find(name)


def test_functions_accept_the_real_arguments():
    functions = {n: v for n, v in REAL.items() if inspect.isroutine(v) and n not in REASONS}
    functions["InferenceSession.__init__"] = real.InferenceSession.__init__
    for name, function in functions.items():
        # That is the real IOBinding's inner class, and `preload_dlls` takes anything here.
        if name.startswith("SessionIOBinding") or name == "preload_dlls":
            continue
        theirs, ours = parameters(function), parameters(find(name))
        assert len(ours) == len(theirs), name
        for (keyword, default), (own_keyword, own_default) in zip(theirs, ours, strict=True):
            assert keyword in (None, own_keyword) and default == own_default, name


def test_enumerations_have_the_real_members():
    def describe(members):
        return {name: (int(member), str(member)) for name, member in members.items()}

    for name, value in REAL.items():
        if hasattr(value, "__members__") and name not in REASONS:
            assert issubclass(find(name), Enum)
            assert describe(find(name).__members__) == describe(value.__members__)


@pytest.mark.parametrize("module", ["_pybind_state", "onnxruntime_pybind11_state"])
def test_the_extension_module_has_the_real_exceptions_and_public_names(module):
    theirs, ours = (vars(getattr(package.capi, module)) for package in (real, own))
    for name, value in theirs.items():
        if isinstance(value, type) and issubclass(value, Exception):
            assert issubclass(ours[name], Exception) and ours[name].__name__ == name
        elif name in own.__all__:
            assert ours[name] is getattr(own, name)
        elif name.startswith("quantize_"):
            with pytest.raises(own.capi._pybind_state.NotImplemented, match="emery quantize"):
                ours[name]()


def sessions(graph):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> g {graph}')
    return [package.InferenceSession(model.SerializeToString()) for package in (real, own)]


def outcome(function, *arguments):
    """A call's results as text, which shows their types too, or the name of what it raises."""
    try:
        return repr(function(*arguments))
    except Exception as error:
        return type(error).__name__


ONE = np.ones(1, np.float32)
FEEDS = [
    *([1, 0], [1.5, 2.0], [None, 1.0], [True], ["a"], ["1"], [], [300], [-1], [2**70]),
    *([np.nan], [1j], [np.float32(1)], [ONE], [[1], [1, 2]], 1, 1.0, "a", None, np.float32(1)),
    *(ONE, np.ones((1, 1), np.float32), np.ones(4, np.float32)[::2], np.ma.array(ONE), np.ones(1)),
    *(np.ones(1, "l"), np.ones(1, "q"), np.ones(1, bool), np.array(["ü"]), {1: 2}),
    np.array(["a", 1, np.nan, None], object),
]


@pytest.mark.parametrize("element", ["float", "int64", "uint8", "bool", "string"])
def test_feeds_are_accepted_or_refused_alike(element):
    theirs, ours = sessions(f"({element}[n] x) => ({element}[n] y) {{ y = Identity(x) }}")
    # For strings, bytes are a documented difference, and have a test of their own.
    for feed in FEEDS if element == "string" else [*FEEDS, [b"a"]]:
        assert outcome(ours.run, None, {"x": feed}) == outcome(theirs.run, None, {"x": feed}), feed


def test_names_are_accepted_or_refused_alike():
    theirs, ours = sessions("(float[n] x) => (float[n] y) { y = Identity(x) }")
    for names in (lambda: "y", lambda: ("y",), lambda: {"y"}, lambda: (n for n in "yy")):
        assert outcome(ours.run, names(), {"x": ONE}) == outcome(theirs.run, names(), {"x": ONE})
    for feeds in ({"x": ONE, "z": None}, {"x": ONE, "z": ONE}, {"z": ONE}, [ONE]):
        assert outcome(ours.run, None, feeds) == outcome(theirs.run, None, feeds)


@pytest.mark.parametrize(
    ("node", "second", "error"),
    [
        ("y = Add(a, b)", np.ones(4, np.float32), "Fail"),
        ("y = MatMul(a, b)", np.ones(4, np.float32), "Fail"),
        ("y = Reshape(a, b)", np.array([4]), "Fail"),
        ("y, i = TopK(a, b)", np.array([4]), "Fail"),
        ("y = GatherElements(a, b)", np.array([4]), "Fail"),
        ("y = Gather(a, b)", np.array([4]), "InvalidArgument"),
        ("y = Expand(a, b)", np.array([4]), "InvalidArgument"),
    ],
)
def test_a_node_that_fails_raises_the_real_class(node, second, error):
    declared = "float[n]" if second.dtype == np.float32 else "int64[1]"
    for session in sessions(f"(float[m] a, {declared} b) => (float[] y) {{ {node} }}"):
        assert outcome(session.run, None, {"a": np.ones(3, np.float32), "b": second}) == error


@pytest.mark.parametrize(
    "expression",
    [
        "str(session.get_inputs()[0])",
        "len({*session.get_inputs(), *session.get_inputs()})",
        "session.get_inputs()[0].shape.pop(), session.get_inputs()[0].shape",
        "[(i.name, str(i.allocator_type), i.device_id) for i in session.get_input_memory_infos()]",
        "session.create_ortvalue_from_shape_and_type([2, 1], np.int8, 'cpu').shape()",
        "session.io_binding().bind_cpu_input('z', ONE)",
        "ort.OrtDevice.make('cpu', 0).device_type()",
        "[getattr(ort.OrtArenaCfg(1, 0, 3, 4), name) for name in public_names(ort.OrtArenaCfg)]",
        "ort.OrtArenaCfg({'max_mem': 3}).max_mem",
        "ort.OrtArenaCfg({'misspelled': 3})",
        "ort.SessionOptions().has_providers(), ort.has_collective_ops(), ort.package_name",
        "ort.InferenceSession(b'', 'options')",
        "np.from_dlpack(ort.OrtValue.ortvalue_from_numpy(ONE)).ctypes.data",
        "ort.OrtValue.from_dlpack(ONE).data_ptr()",
        "ort.OrtValue.from_dlpack(ONE.__dlpack__()).numpy()",
        "ort.OrtValue.from_dlpack(np.ones(4)[::2])",
    ],
)
def test_expressions_give_the_same(expression):
    pairs = zip(
        (real, own), sessions("(float[n] x) => (float[n] y) { y = Identity(x) }"), strict=True
    )
    theirs, ours = (
        outcome(eval, expression, globals() | {"ort": ort, "session": session})
        for ort, session in pairs
    )
    assert ours == theirs != "AttributeError"
