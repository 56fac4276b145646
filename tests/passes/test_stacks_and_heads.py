"""The rewrites that keep deformable attention in NHWC."""

import pytest

from tests.support.net import Net, checker, floats


def step_names(net, y, *shapes):
    check = checker(net.model(y), tolerance=0, thread_counts=(1,))
    check(*(floats(*shape, seed=seed) for seed, shape in enumerate(shapes)))
    return [step.name for step in check.model.steps]


@pytest.mark.parametrize(
    ("axis", "shape", "is_merged"),
    [(2, [-1, 3, 32], True), (1, [-1, 6, 16], True), (2, [-1, 6, 16], False), (1, [-1, 96], False)],
)
def test_a_flattened_stack_is_written_in_place(axis, shape, is_merged):
    net = Net()
    parts = (net.Unsqueeze(net.Relu(net.input(name, ["n", 3, 16])), [axis]) for name in "ab")
    y = net.Reshape(net.Concat(*parts, axis=axis), shape)
    assert ("Concat" not in step_names(net, y, (2, 3, 16), (2, 3, 16))) == is_merged


def test_heads_move_to_the_batch_in_one_copy():
    net = Net()
    by_channel = net.Transpose(net.input("x", ["n", 20, 24]), perm=[0, 2, 1])
    y = net.MaxPool(net.Reshape(by_channel, [-1, 8, 4, 5]), kernel_shape=[2, 2])
    assert step_names(net, y, (2, 20, 24)) == ["Reshape (copy)", "MaxPool", "Output (copy)"]
