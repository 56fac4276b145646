"""A mutation fuzzer for ONNX models. Each mutant must run or raise an `emery.Error`."""

import random
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import emery
from emery.ops import OPERATORS

EDGE_INTEGERS = [0, 1, 2, 3, -1, -2, 7, 2**31, -(2**63), 2**63 - 1]


def random_attribute_value(rng):
    integers = [rng.choice(EDGE_INTEGERS) for _ in range(rng.randint(1, 4))]
    return rng.choice([integers, integers, integers[0], 0.5, [1.5, 2.0], "SAME_UPPER"])


def mutate(model, rng):
    """Make one random change to the model, and serialize it, at times with a corrupt byte."""
    graph = model.graph
    node, tensor = rng.choice(graph.node), rng.choice(graph.initializer)
    match rng.randrange(7):
        case 0:
            node.op_type = rng.choice([name for name in OPERATORS if name.isidentifier()])
        case 1:
            names = [name for other in graph.node for name in other.input]
            node.input[rng.randrange(len(node.input))] = rng.choice([*names, ""])
        case 2:
            node.input.append(tensor.name)
        case 3 | 4:
            parameters = OPERATORS[node.op_type].signature.parameters
            names = [name for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY]
            node.attribute.append(
                helper.make_attribute(rng.choice(names or ["a"]), random_attribute_value(rng))
            )
        case 5:
            array = numpy_helper.to_array(tensor)
            changed = rng.choice(
                [array.T, array[None], array.ravel()[:0], np.array(rng.choice(EDGE_INTEGERS))]
            )
            tensor.CopyFrom(numpy_helper.from_array(changed, tensor.name))
        case 6:
            model.opset_import[0].version = rng.randint(0, 30)
    data = bytearray(model.SerializeToString())
    if rng.random() < 0.2:
        data[rng.randrange(1500)] = rng.randrange(256)
    return data


def main(folder, first_seed, count):
    """Try mutants of the folder's model, and print how many ran and how many were refused."""
    feeds, ran = dict(np.load(Path(folder) / "feeds.npz")), 0
    for seed in range(int(first_seed), int(first_seed) + int(count)):
        data = mutate(onnx.load(Path(folder) / "model.onnx"), random.Random(seed))
        try:
            emery.load(data).run(feeds)
            ran += 1
        except emery.Error:
            pass
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    print(ran, int(count) - ran)
