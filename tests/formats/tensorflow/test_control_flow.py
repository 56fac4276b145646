"""Branches, loops, lists, variables and random numbers, in each form that TensorFlow writes."""

import numpy as np
import pytest

import emery
from emery.formats.tensorflow.operators import CONVERTERS
from emery.formats.tensorflow.scope import SCOPE_CONVERTERS
from tests.formats.tensorflow.support import (
    assert_runs_like,
    frozen,
    graph_of,
    in_session,
    op_types_in,
    raw,
    specs,
    tf,
    v1,
)
from tests.support.net import assert_native, floats

WEIGHTS = floats(4, 4) / 2
CALLS = [(floats(rows, 4), np.int32(n)) for rows, n in [(3, 0), (1, 1), (6, 2), (2, 5), (3, -1)]]
SIGNATURE = specs(CALLS[0], dynamic_axes=1)


def branch(x, n):
    def shared():
        y = tf.tanh(x @ WEIGHTS)
        return y + 1, tf.reduce_sum(y)

    return tf.cond(n > 1, shared, lambda: (-x, tf.constant(2.0)))


def nested_branches(x, n):
    predicate = n > 0
    y = tf.cond(predicate, lambda: tf.cond(n > 1, lambda: x * 2, lambda: x + 1), lambda: x)
    return tf.cond(
        predicate,
        lambda: tf.cond(predicate, lambda: y * y, lambda: y),
        lambda: tf.concat([y, x], 0),
    )


def case(x, n):
    return tf.switch_case(n, [lambda: x + 1, lambda: x * 2, lambda: -x, lambda: x * x])


def loop(x, n):
    return tf.while_loop(lambda i, _: i < n, lambda i, y: (i + 1, tf.tanh(y @ WEIGHTS) + x), [0, x])


def until_large(x, _):
    return tf.while_loop(lambda y: tf.reduce_sum(y * y) < 1000, lambda y: [y * 2 + 1], [x])


def branch_in_loop_in_branch(x, n):
    def step(i, y):
        return i + 1, tf.cond(i % 2 > 0, lambda: loop(y, i)[1], lambda: y * 0.5)

    return tf.cond(n > 0, lambda: tf.while_loop(lambda i, _: i < n, step, [0, x])[1], lambda: x)


def scan(x, _):
    return tf.scan(lambda state, row: tf.tanh(state * 0.5 + row), x, tf.zeros(4))


def mapping(x, _):
    return tf.map_fn(lambda row: tf.stack([row, row * row]), x)


def growing_list(x, n):
    def step(i, rows):
        return i + 1, rows.write(i, x[0] * tf.cast(i, tf.float32))

    start = tf.TensorArray(tf.float32, 0, dynamic_size=True, element_shape=[4])
    rows = tf.while_loop(lambda i, _: i < n + 2, step, [0, start])[1]
    return rows.stack(), rows.size()


def list_read_back(x, _):
    def step(i, rows):
        return i + 1, rows.write(i, rows.read(i - 1) * x[0] + 1)

    start = tf.TensorArray(tf.float32, 4, clear_after_read=False, element_shape=[4]).write(0, x[0])
    return tf.while_loop(lambda i, _: i < 4, step, [1, start])[1].gather([3, 1])


def list_written_in_a_branch(x, n):
    def step(i, count, rows):
        def keep():
            return count + 1, rows.write(count, rows.read(count - 1) + x[0])

        return i + 1, *tf.cond(i % 2 > 0, keep, lambda: (count, rows))

    start = tf.TensorArray(
        tf.float32, 0, dynamic_size=True, clear_after_read=False, element_shape=[4]
    )
    return tf.while_loop(lambda i, *_: i < n, step, [0, 1, start.write(0, x[0])])[2].stack()


def growing_tensor(x, n):
    shapes = [tf.TensorShape([]), tf.TensorShape([None, 4])]
    return tf.while_loop(
        lambda i, _: i < n, lambda i, y: (i + 1, tf.concat([y, x], 0)), [0, x], shapes
    )


def call(x, n):
    inner = tf.function(lambda a: (tf.nn.top_k(a, 2).indices, a * 2), autograph=False)
    return tf.identity_n([*inner(x), inner(-x)[0] + n])


FLOWS = [
    branch,
    nested_branches,
    loop,
    until_large,
    branch_in_loop_in_branch,
    scan,
    mapping,
    growing_list,
    list_read_back,
    list_written_in_a_branch,
    growing_tensor,
    call,
]


def write(flow, form):
    if form == "v1":
        return in_session(flow, SIGNATURE)
    trace = graph_of if form == "functional" else frozen
    return *trace(flow, SIGNATURE), tf.function(flow, input_signature=SIGNATURE, autograph=False)


@pytest.mark.parametrize("form", ["v1", "functional", "lowered"])
@pytest.mark.parametrize("flow", FLOWS)
def test_control_flow(flow, form):
    graph, outputs, run = write(flow, form)
    assert_native(assert_runs_like(graph.SerializeToString(), outputs, run, CALLS))


def test_case():
    graph, outputs, run = write(case, "functional")
    assert_native(assert_runs_like(graph.SerializeToString(), outputs, run, CALLS))


def test_a_bare_switch_and_merge():
    def flow(x, n):
        no, yes = raw.Switch(data=x, pred=n > 1)
        first = raw.Merge(inputs=[yes * 2, no + 1])
        no, yes = raw.Switch(data=first.output, pred=n > 0)
        return first.value_index, raw.Merge(inputs=[tf.abs(no), yes])

    graph, outputs, run = in_session(flow, SIGNATURE)
    assert_runs_like(graph.SerializeToString(), outputs, run, CALLS)
    with pytest.raises(emery.UnsupportedOperatorError, match="only inside a branch"):
        emery.load(graph.SerializeToString(), outputs=["Abs"])


def stateful(is_resource):
    def flow(x, n):
        total = v1.Variable(tf.ones(4), use_resource=is_resource, name="total")
        count = v1.Variable(0, use_resource=is_resource, name="count")
        last = v1.Variable(tf.zeros(4), use_resource=is_resource, name="last")
        before = total + 0
        with tf.control_dependencies([before]):
            writes = [v1.assign_add(total, x[0]), v1.assign(last, before)]
        counted = tf.cond(n > 0, lambda: v1.assign_sub(count, n) + 0, lambda: n)
        with tf.control_dependencies(writes):
            return before + tf.identity(writes[1]) * 2, counted

    return flow


@pytest.mark.parametrize("is_resource", [False, True])
def test_variables_persist_between_runs(is_resource):
    graph, outputs, run = in_session(stateful(is_resource), SIGNATURE)
    assert_runs_like(graph.SerializeToString(), outputs, run, CALLS)


@pytest.mark.parametrize("op_type", ["RandomUniform", "RandomUniformInt", "RandomStandardNormal"])
@pytest.mark.parametrize("is_64_bit", [False, True])
def test_seeded_random_numbers_match_tensorflow(op_type, is_64_bit):
    def flow(x, _):
        given = {"dtype": tf.float64 if is_64_bit and "Uniform" in op_type else tf.float32}
        if op_type.endswith("Int"):
            ends = np.int64([-5, 2**40]) if is_64_bit else np.int32([-5, 1000])
            given = {"minval": ends[0], "maxval": ends[1]}
        return getattr(raw, op_type)(shape=tf.shape(x) - [0, 1], seed=2**33 + 5, seed2=-7, **given)

    graph, outputs, run = in_session(flow, SIGNATURE)
    assert_runs_like(graph.SerializeToString(), outputs, run, CALLS)


def test_every_kind_of_list_and_control_flow_has_a_case():
    graphs = [write(flow, form)[0] for flow in FLOWS for form in ("v1", "functional")]
    graphs += [
        write(case, "functional")[0],
        *(in_session(stateful(r), SIGNATURE)[0] for r in (False, True)),
    ]
    covered = set().union(*map(op_types_in, graphs))
    wanted = {
        *SCOPE_CONVERTERS,
        *(op_type for op_type in CONVERTERS if op_type.startswith(("TensorList", "TensorArray"))),
    }
    # The others are stateful or reference variants of covered ops, or are tested elsewhere.
    variants = {
        "If",
        "While",
        "Case",
        "StatefulPartitionedCall",
        "RefEnter",
        "RefIdentity",
        "Variable",
    }
    assert wanted - covered - variants == {
        "PlaceholderWithDefault",
        "ResourceGather",
        "ResourceGatherNd",
    }
