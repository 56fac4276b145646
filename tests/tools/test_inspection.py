"""Profiles, drawings and generated code."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import onnx
import pytest
from playwright.sync_api import sync_playwright

from emery import load
from tests.support.net import Net, floats

ODD_NAMES = ["<script>alert(1)</script>", '"]; a -> b \\N &amp; {{ 1 }}', "[red]\x1b[2J[/blue]"]
SHOWN_NAMES = [name.replace("\x1b", r"\x1b") for name in ODD_NAMES]


def save_odd_model():
    net = Net()
    x = net.input("x", ["n", 64])
    for number, name in enumerate(ODD_NAMES):
        x = net.MatMul(x, floats(64, 64, seed=number), name=name, out=f"{name}!")
    onnx.save(net.model(net.Relu(x), x), "odd.onnx")


def texts_of(svg):
    return [item.text for item in ElementTree.parse(svg).iter() if item.tag.endswith("}text")]


def test_a_profile_counts_each_step_and_names_its_nodes(tmp_path):
    net = Net()
    y = net.Relu(net.MatMul(net.input("x", ["n", 8]), floats(8, 4), name="dense"), name="act")
    model = net.load(net.Det(y, name="volume"))
    profile = model.profile({"x": floats(4, 8)}, seconds=0)
    first, last = profile.steps
    assert (first.nodes, first.flops) == (("dense", "act"), 2 * 4 * 8 * 4)
    assert (last.nodes, last.executor, last.flops) == (("volume",), "numpy", 0)
    assert first.flops_per_second == first.flops / first.seconds < profile.peak.flops_per_second
    assert profile.seconds == first.seconds + last.seconds
    profile.save_trace(tmp_path / "trace.json")
    run, *events = json.loads((tmp_path / "trace.json").read_text())
    assert [event["args"]["nodes"] for event in events] == [["dense", "act"], ["volume"]]
    assert events[1]["ts"] == pytest.approx(events[0]["dur"])
    assert run["dur"] == pytest.approx(1e6 * profile.seconds)


def test_a_model_with_no_steps_has_a_report(tmp_path):
    net = Net()
    profile = net.load(net.input("x", [0])).profile({"x": floats(0)}, 0)
    profile.save_html(tmp_path / "report.html")
    assert "in 0 steps" in (tmp_path / "report.html").read_text()


def test_buffers_that_are_live_together_never_overlap_in_the_memory_plan():
    model = load(Path(__file__).parents[2] / "src/emery/cli/demo_data/digits.onnx")
    blocks = model.profile({"pixels": floats(3, 1, 8, 8)}, 0)._blocks
    assert len(blocks) > 3
    for index, a in enumerate(blocks):
        for b in blocks[:index]:
            if a.first <= b.last and b.first <= a.last:
                assert a.offset + a.size <= b.offset or b.offset + b.size <= a.offset


def test_the_report_in_a_browser(emery, tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    save_odd_model()
    steps = emery("profile odd.onnx -s n=9 --seconds 0 --html report.html --json")["steps"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        events, address = [], (tmp_path / "report.html").as_uri()
        for kind in ("request", "dialog", "pageerror", "console"):
            page.on(kind, lambda event: events.append(getattr(event, "url", event)))
        page.goto(address)
        names = page.locator("td.nodes:visible")
        assert names.all_inner_texts()[:3] == SHOWN_NAMES
        assert page.locator("script").count() == 1
        assert page.locator("#roofline circle").count() == 3
        assert page.locator("#roofline title").first.text_content().endswith(SHOWN_NAMES[0])
        assert page.locator("#memory rect").count() == 2
        page.get_by_role("button", name="ms").click()
        order = [int(n) - 1 for n in page.locator("td:first-child").all_inner_texts()]
        assert [steps[index]["ms"] for index in order] == sorted(
            (s["ms"] for s in steps), reverse=True
        )
        page.get_by_role("searchbox").fill("<SCRIPT")
        assert names.all_inner_texts() == SHOWN_NAMES[:1]
        page.locator("#memory rect").last.click()
        assert page.locator("tr:target").is_visible()
        assert events == [address]


@pytest.mark.parametrize(
    "line", ["profile --seconds 0", "inspect --why", "compare --against int8 --tolerance 1e9"]
)
def test_names_are_escaped_on_a_terminal(emery, line):
    save_odd_model()
    output = emery(f"{line} odd.onnx")
    assert "\x1b" not in output
    assert all(name in output for name in SHOWN_NAMES[-1 if "compare" in line else 0 :])


def test_names_are_escaped_in_drawings_traces_and_code(emery):
    save_odd_model()
    emery("inspect odd.onnx --draw after.svg --draw-original before.svg")
    for drawing in ("after.svg", "before.svg"):
        assert set(SHOWN_NAMES) <= set(texts_of(drawing))
        assert "<script" not in Path(drawing).read_text()
    emery("profile odd.onnx --seconds 0 --trace trace.json")
    events = json.loads(Path("trace.json").read_text())
    assert [event["args"]["nodes"] for event in events[1:4]] == [[name] for name in ODD_NAMES]
    assert "script" not in emery("inspect odd.onnx --llvm 1 --asm 1")


def test_drawings_before_and_after_optimization(emery):
    net, then, otherwise = Net(), Net(label="then"), Net(label="else")
    x = net.input("x", ["n", 4])
    gated = net.Mul(x, net.Sigmoid(x))
    bodies = {"then_branch": then.graph(then.Neg(gated))}
    bodies["else_branch"] = otherwise.graph(otherwise.Abs(gated))
    onnx.save(net.model(net.If(net.input("flag", [], bool), **bodies)), "if.onnx")
    emery("inspect if.onnx --draw after.svg --draw-original before.svg")
    assert {"Sigmoid", "Neg", "Abs", "f32[n, 4]"} <= set(texts_of("before.svg"))
    assert "Sigmoid" not in texts_of("after.svg")
    emery("inspect if.onnx --draw after.dot")
    assert Path("after.dot").read_text().count("subgraph") == 2
    with pytest.raises(SystemExit, match=r"\.svg or \.dot"):
        emery("inspect if.onnx --draw after.png")


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda n, y, x: [n.Relu(y)], None),
        (lambda n, y, x: [n.Relu(y), y], "also an output"),
        (lambda n, y, x: [n.Relu(y), n.Neg(y)], "read by 2 steps"),
        (lambda n, y, x: [n.Mul(y, floats(3, 1, 4))], "broadcast"),
        (lambda n, y, x: [n.Add(y, n.MatMul(x, floats(4, 4, seed=1)))], "already fused with"),
    ],
)
def test_why_a_fusion_was_declined(emery, build, reason):
    net = Net()
    x = net.input("x", ["n", 4])
    onnx.save(net.model(*build(net, net.MatMul(x, floats(4, 4), name="dense"), x)), "why.onnx")
    declined = emery("inspect why.onnx --why --json")["declined_fusions"]
    assert [item["nodes"] for item in declined] == [["dense"]] * bool(reason)
    assert all(reason in item["reason"] for item in declined)


def test_the_llvm_ir_and_assembly_of_a_step(emery):
    code = emery("inspect model.onnx --llvm 1 --asm 1 --json")
    symbol = code["llvm"].partition("@")[2].partition("(")[0]
    assert code["llvm"].startswith("define void @emery_")
    assert f"{symbol}:" in code["asm"]
    for flags, message in [("--asm 2", "no step 2"), ("--llvm 1 --backend reference", "numpy")]:
        with pytest.raises(SystemExit, match=message):
            emery(f"inspect model.onnx {flags}")
