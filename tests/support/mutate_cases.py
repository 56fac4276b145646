"""Damage ONNX's node cases. Each must raise an `emery.Error`, or run alike on both backends."""

import pickle
import random
import resource
from pathlib import Path

import numpy as np
from onnx import helper, numpy_helper

import emery
from emery.ops import OPERATORS
from tests.support.mutate import NUMBERS, odd_value

_MEMORY_CAP = 6 * 2**30
_QUANTIZING = ("QuantizeLinear", "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul")


def odd_array(array, chance):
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
            chance.choice([*NUMBERS[:7], 1000])
            if array.dtype.kind == "i"
            else chance.choice([0, -1.5, 3, np.nan])
        )
        changed.flat[chance.randrange(array.size)] = np.array(number).astype(array.dtype)
        choices += [changed] * 4 + [array.astype(chance.choice(["f4", "f8", "i8", "u1"]))]
    return np.array(chance.choice(choices))


def mutate(model, arrays, chance):
    node, feeds = model.graph.node[0], dict(arrays)
    names = [
        p.name for p in OPERATORS.get(node.op_type, OPERATORS["Neg"]).signature.parameters.values()
    ]
    match chance.randrange(6):
        case 0:
            name = chance.choice(
                [*names[len(node.input) :], *(a.name for a in node.attribute), "a"]
            )
            node.attribute.append(helper.make_attribute(name, odd_value(chance)))
        case 1 if node.input:
            node.input[chance.randrange(len(node.input))] = chance.choice([*node.input, ""])
        case 2:
            model.opset_import[0].version = chance.randint(1, 30)
        case _ if feeds:
            name = chance.choice(list(feeds))
            feeds[name] = odd_array(feeds[name], chance)
    del model.graph.input[:]
    for name, array in list(feeds.items()):
        if chance.random() < 0.3:
            model.graph.initializer.append(numpy_helper.from_array(feeds.pop(name), name))
        else:
            shape = [chance.choice([size, size, None]) for size in array.shape]
            code = helper.np_dtype_to_tensor_dtype(array.dtype)
            model.graph.input.append(helper.make_tensor_value_info(name, code, shape))
    return feeds


def outcome(model, feeds, backend):
    try:
        return list(emery.load(model, backend=backend, seed=0).run(feeds).values())
    except emery.Error:
        return None


def quantizes_nan(model, feeds):
    arrays = [*feeds.values(), *map(numpy_helper.to_array, model.graph.initializer)]
    return model.graph.node[0].op_type in _QUANTIZING and any(
        array.dtype.kind == "f" and np.isnan(array).any() for array in arrays
    )


def try_seed(cases, seed):
    chance = random.Random(seed)
    model, arrays = pickle.loads(chance.choice(cases[chance.choice(sorted(cases))]))
    feeds = mutate(model, arrays, chance)
    native, reference = (outcome(model, feeds, backend) for backend in ("native", "reference"))
    levels_are_open = quantizes_nan(model, feeds)
    for a, b in zip(native or (), reference or (), strict=bool(native and reference)):
        if isinstance(a, np.ndarray) and a.dtype.kind in ("f" if levels_are_open else "fiub"):
            np.testing.assert_allclose(a.astype(float), b.astype(float), 2e-2, 1e-3, strict=True)
    return native is not None


def main(cases_file, first_seed, count):
    """The file holds, by operator, pickled pairs of a model and its feeds."""
    resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_CAP, _MEMORY_CAP))
    cases, ran = pickle.loads(Path(cases_file).read_bytes()), 0
    for seed in range(int(first_seed), int(first_seed) + int(count)):
        try:
            with np.errstate(all="ignore"):
                ran += try_seed(cases, seed)
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    print(ran, int(count) - ran)
