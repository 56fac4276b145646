"""A mutation fuzzer for ONNX's node cases.

Each mutant must raise an `emery.Error`, or give the same results on both backends.
"""

import pickle
import random
from pathlib import Path

import numpy as np
from onnx import helper, numpy_helper

import emery
from emery.ops import OPERATORS
from tests.support.mutate import EDGE_INTEGERS, random_attribute_value
from tests.support.platforms import cap_memory

_MAX_MEMORY_BYTES = 6 * 2**30
_QUANTIZING_OPERATORS = ("QuantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul")


def mutate_array(array, rng):
    """Change the shape, the dtype or one element of an array."""
    choices = [
        array.T,
        array[None],
        array.ravel(),
        array.ravel()[:1].reshape(-1),
        array.ravel()[:0],
    ]
    if array.ndim:
        choices += [array[1:], array[..., :-1], array[..., :0], np.concatenate([array, array], -1)]
    if array.dtype.kind in "if" and array.size:
        changed = array.copy()
        number = (
            rng.choice([*EDGE_INTEGERS[:7], 1000])
            if array.dtype.kind == "i"
            else rng.choice([0, -1.5, 3, np.nan])
        )
        changed.flat[rng.randrange(array.size)] = np.array(number).astype(array.dtype)
        choices += [changed] * 4 + [array.astype(rng.choice(["f4", "f8", "i8", "u1"]))]
    return np.array(rng.choice(choices))


def mutate(model, arrays, rng):
    """Make one random change to the model or its inputs, and return the feeds.

    Some inputs also become initializers, and some axes symbolic.
    """
    node, feeds = model.graph.node[0], dict(arrays)
    names = [
        p.name for p in OPERATORS.get(node.op_type, OPERATORS["Neg"]).signature.parameters.values()
    ]
    match rng.randrange(6):
        case 0:
            name = rng.choice([*names[len(node.input) :], *(a.name for a in node.attribute), "a"])
            node.attribute.append(helper.make_attribute(name, random_attribute_value(rng)))
        case 1 if node.input:
            node.input[rng.randrange(len(node.input))] = rng.choice([*node.input, ""])
        case 2:
            model.opset_import[0].version = rng.randint(1, 30)
        case _ if feeds:
            name = rng.choice(list(feeds))
            feeds[name] = mutate_array(feeds[name], rng)
    del model.graph.input[:]
    for name, array in list(feeds.items()):
        if rng.random() < 0.3:
            model.graph.initializer.append(numpy_helper.from_array(feeds.pop(name), name))
        else:
            shape = [rng.choice([size, size, None]) for size in array.shape]
            code = helper.np_dtype_to_tensor_dtype(array.dtype)
            model.graph.input.append(helper.make_tensor_value_info(name, code, shape))
    return feeds


def try_run(model, feeds, backend):
    """Return the outputs, or None if Emery refuses the model or the feeds."""
    try:
        return list(emery.load(model, backend=backend, seed=0).run(feeds).values())
    except emery.Error:
        return None


def quantizes_nan(model, feeds):
    """Whether the node may quantize a NaN, for which ONNX defines no result."""
    arrays = [*feeds.values(), *map(numpy_helper.to_array, model.graph.initializer)]
    return model.graph.node[0].op_type in _QUANTIZING_OPERATORS and any(
        array.dtype.kind == "f" and np.isnan(array).any() for array in arrays
    )


def comparable(model, array):
    """Return a result as floats, with both parts of a complex NaN as NaN.

    Which parts of a spectrum a NaN reaches depends on the FFT's algorithm.
    """
    floats = array.astype(float)
    if model.graph.node[0].op_type in ("DFT", "STFT"):
        floats[np.isnan(floats).any(axis=-1)] = np.nan
    return floats


def try_seed(cases, seed):
    """Compare the backends on one mutant, and return whether the native one ran it."""
    rng = random.Random(seed)
    model, arrays = pickle.loads(rng.choice(cases[rng.choice(sorted(cases))]))
    feeds = mutate(model, arrays, rng)
    native, reference = (try_run(model, feeds, backend) for backend in ("native", "reference"))
    integers_are_undefined = quantizes_nan(model, feeds)
    for a, b in zip(native or (), reference or (), strict=bool(native and reference)):
        if isinstance(a, np.ndarray) and a.dtype.kind in (
            "f" if integers_are_undefined else "fiub"
        ):
            pair = comparable(model, a), comparable(model, b)
            np.testing.assert_allclose(*pair, 2e-2, 1e-3, strict=True)
    return native is not None


def main(cases_file, first_seed, count):
    """Try mutants, and print how many ran and how many were refused.

    The file maps each operator to a list of pickled pairs of a model and its feeds.
    """
    cap_memory(_MAX_MEMORY_BYTES)
    cases, ran = pickle.loads(Path(cases_file).read_bytes()), 0
    for seed in range(int(first_seed), int(first_seed) + int(count)):
        try:
            with np.errstate(all="ignore"):
                ran += try_seed(cases, seed)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    print(ran, int(count) - ran)
