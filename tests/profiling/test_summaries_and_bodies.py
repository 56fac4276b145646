"""What a profile opens with, and its steps inside branches and loops."""

import shutil

import numpy as np
import onnx
import pytest
from playwright.sync_api import sync_playwright

import emery
from tests.support.net import Net, floats


def layers_and_a_numpy_step():
    net = Net()
    x = net.Relu(net.MatMul(net.input("x", [64, 16]), floats(16, 16)))
    x = net.Reshape(net.MatMul(x, floats(16, 16, seed=1)), [-1, 4, 4])
    return net.model(net.Abs(net.Neg(net.Det(x))))


def branch_in_a_loop(finish):
    """A loop whose body has a branch. The side that never runs ends with the operator `finish`."""
    net, body, then, otherwise = Net(), Net(label="b"), Net(label="t"), Net(label="e")
    body.input("iteration", [], np.int64)
    going, state = body.input("going", [], bool), body.input("state", [4, 4])
    taken = then.graph(then.MatMul(state, floats(4, 4), name="taken"))
    skipped = otherwise.graph(
        otherwise.Add(state, getattr(otherwise, finish)(state, name="skipped"))
    )
    chosen = body.If(net.input("flag", [], bool), then_branch=taken, else_branch=skipped, name="if")
    graph = body.graph(going, body.Tanh(chosen, name="inside"))
    x = net.MatMul(net.input("x", [4, 4]), floats(4, 4), name="before")
    looped = net.Loop(net.input("count", [], np.int64), None, x, body=graph, name="loop")
    return net.model(net.Softmax(looped, name="after"))


def test_the_totals_by_operator_and_the_share_of_numpy():
    profile = emery.load(layers_and_a_numpy_step()).profile({"x": floats(64, 16)}, 0)
    first, second, determinants, _ = (step.seconds for step in profile.steps)
    totals = {total.name: total for total in profile.operators}
    assert totals.keys() == {"MatMul", "Det", "elementwise"}
    assert totals["MatMul"] == ("MatMul", "native", 2, first + second)
    assert totals["Det"] == ("Det", "numpy", 1, determinants)
    assert list(totals) == sorted(totals, key=lambda name: -totals[name].seconds)
    assert profile.numpy_share == determinants / profile.seconds
    headline, _, costliest, *_ = str(profile).splitlines()
    assert headline.endswith(f"4 steps; 1 in NumPy, for {profile.numpy_share:.1%} of the time")
    assert max(profile.steps, key=lambda step: step.seconds).name in costliest


@pytest.mark.parametrize(("finish", "executor"), [("Exp", "native"), ("Det", "numpy")])
def test_the_steps_inside_loops_and_branches(finish, executor):
    model = emery.load(branch_in_a_loop(finish))
    for count in (0, 3):
        profile = model.profile({"x": floats(4, 4), "flag": True, "count": count}, 0)
        assert [step.name for step in profile.steps] == [step.name for step in model.steps]
        steps = {node: step for step in profile.steps for node in step.nodes}
        depths = {"before": 0, "inside": 1, "taken": 2, "skipped": 2, "after": 0}
        assert {node: steps[node].depth for node in depths} == depths
        assert [steps[node].executor for node in ("loop", "if")] == [executor] * 2
        assert [node for node in depths if not steps[node].seconds] == (
            ["skipped"] if count else ["inside", "taken", "skipped"]
        )
        assert (steps["before"].flops, steps["taken"].flops) == (128, 0)


def test_a_body_has_the_time_of_all_its_calls_and_its_caller_only_the_rest(monkeypatch):
    model = emery.load(branch_in_a_loop("Det"))
    clock, determinant = [0.0], np.linalg.det

    def slow_determinant(x):
        clock[0] += 1
        return determinant(x)

    monkeypatch.setattr(np.linalg, "det", slow_determinant)
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    profile = model.profile({"x": floats(4, 4), "flag": False, "count": 3}, 0)
    seconds = {step.name: step.seconds for step in profile.steps if step.executor == "numpy"}
    assert seconds == {"WhileLoop": 0, "IfThenElse": 0, "Det": 3}


@pytest.mark.parametrize("in_numpy", [False, True])
def test_sizes_that_depend_on_data_in_a_branch_that_may_not_run(in_numpy, tmp_path):
    net, then, otherwise = Net(), Net(label="t"), Net(label="e")
    x = net.input("x", ["n", 4])
    kept = then.Compress(x, net.input("keep", ["n"], bool), axis=0)
    taken = then.graph(then.MatMul(kept, floats(4, 4), name="product"))
    other = otherwise.Det(otherwise.Slice(x, [0], [4])) if in_numpy else 2.0
    skipped = otherwise.graph(otherwise.Mul(x, other))
    model = net.load(
        net.Neg(net.If(net.input("flag", [], bool), then_branch=taken, else_branch=skipped))
    )
    for flag, rows in [(False, 2), (True, 2), (True, 0)]:
        profile = model.profile({"x": floats(5, 4), "keep": np.arange(5) < rows, "flag": flag}, 0)
        (product,) = (step for step in profile.steps if step.name == "MatMul")
        assert (product.depth, product.flops) == (1, 32 * rows * flag)
        profile.save_html(tmp_path / "report.html")


def test_the_command_opens_with_the_summary(emery):
    onnx.save(layers_and_a_numpy_step(), "model.onnx")
    lines = emery("profile model.onnx --seconds 0").splitlines()
    assert "4 steps; 1 in NumPy" in lines[0]
    titles = ["Costliest steps", "By operator", "Steps"]
    assert [line for line in lines if line in titles] == titles
    assert "\nSteps" not in emery("profile model.onnx --seconds 0 --top 1")
    report = emery("profile model.onnx --seconds 0 --top 2 --json")
    times = [step["ms"] for step in report["steps"]]
    assert [times[item["step"] - 1] for item in report["costliest"]] == sorted(times)[:1:-1]
    assert sum(item["ms"] for item in report["operators"]) == pytest.approx(report["ms"])
    assert report["numpy_share"] == pytest.approx(times[2] / report["ms"])


def test_the_page_opens_with_the_summary_and_indents_bodies(tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    model = emery.load(branch_in_a_loop("Det"))
    profile = model.profile({"x": floats(4, 4), "flag": False, "count": 3}, 0)
    profile.save_html(tmp_path / "report.html")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.goto((tmp_path / "report.html").as_uri())
        assert page.locator("#operators tbody tr").count() == len(profile.operators)
        page.locator("#costliest a").first.click()
        slowest = max(profile.steps, key=lambda step: step.seconds)
        assert slowest.name in page.locator("#steps tr:target").inner_text()
        cells = page.locator("#steps td:nth-child(2)")
        indents = cells.evaluate_all("cells => cells.map(c => parseFloat(c.style.paddingLeft))")
        assert [sorted(set(indents)).index(n) for n in indents] == [s.depth for s in profile.steps]
