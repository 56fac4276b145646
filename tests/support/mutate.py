"""Damage a model in many ways. Each result must run or raise an `emery.Error`."""

import random
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import emery
from emery.ops import OPERATORS

NUMBERS = [0, 1, 2, 3, -1, -2, 7, 2**31, -(2**63), 2**63 - 1]


def odd_value(chance):
    integers = [chance.choice(NUMBERS) for _ in range(chance.randint(1, 4))]
    return chance.choice([integers, integers, integers[0], 0.5, [1.5, 2.0], "SAME_UPPER"])


def mutate(model, chance):
    graph = model.graph
    node, tensor = chance.choice(graph.node), chance.choice(graph.initializer)
    match chance.randrange(7):
        case 0:
            node.op_type = chance.choice([name for name in OPERATORS if name.isidentifier()])
        case 1:
            names = [name for other in graph.node for name in other.input]
            node.input[chance.randrange(len(node.input))] = chance.choice([*names, ""])
        case 2:
            node.input.append(tensor.name)
        case 3 | 4:
            parameters = OPERATORS[node.op_type].signature.parameters
            names = [name for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY]
            node.attribute.append(
                helper.make_attribute(chance.choice(names or ["a"]), odd_value(chance))
            )
        case 5:
            array = numpy_helper.to_array(tensor)
            changed = chance.choice(
                [array.T, array[None], array.ravel()[:0], np.array(chance.choice(NUMBERS))]
            )
            tensor.CopyFrom(numpy_helper.from_array(changed, tensor.name))
        case 6:
            model.opset_import[0].version = chance.randint(0, 30)
    data = bytearray(model.SerializeToString())
    if chance.random() < 0.2:
        data[chance.randrange(1500)] = chance.randrange(256)
    return data


def main(folder, first_seed, count):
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
