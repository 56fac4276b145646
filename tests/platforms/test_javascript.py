"""The ES module of a WebAssembly export, and its types."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from emery.base.dtypes import PRIMITIVE, dtype_named
from tests.manual.examples import code_blocks
from tests.support.exports import Export, assert_same_bits, export, require_program
from tests.support.families import DIGITS
from tests.support.net import Net, floats
from tests.support.process import ROOT

pytestmark = pytest.mark.wasm

_PRELUDE = """
import { readFileSync } from "node:fs";
import { create } from "./net.mjs";
const pixels = { data: new Float32Array(64), shape: [1, 1, 8, 8] };
const outcome = async (action) => {
    try { await action(); return "worked"; } catch (e) { return `${e.code}: ${e.message}`; }
};
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    export(DIGITS, path := tmp_path_factory.mktemp("wasm") / "my net #1 ü", target="wasm32")
    return path


def run_node(folder, source, *flags):
    """Run a module, which must end by itself, and return the lines that it printed."""
    (folder / "test.mjs").write_text(_PRELUDE + source, "utf-8")
    command = [require_program("node"), *flags, folder / "test.mjs"]
    return subprocess.check_output(command, encoding="utf-8", timeout=60).splitlines()


def test_the_manuals_example(emery):
    manual = (ROOT / "docs/webassembly.md").read_text("utf-8")
    (command, *_), (script, *_) = (code_blocks(manual, language) for language in ("sh", "js"))
    shutil.copy(DIGITS, ".")
    emery(command.partition("emery ")[2].splitlines()[0])
    assert {path.suffix for path in Path("web").iterdir()} == {".mjs", ".mts", ".wasm", ".weights"}
    Path("classify.mjs").write_text(script)
    printed = subprocess.check_output([require_program("node"), "classify.mjs"], text=True)
    assert printed == "It is a 1.\n"


def test_wrong_feeds_are_named(folder):
    cases = {
        "undefined": "the feeds must be an object",
        "{}": 'input "pixels" is missing',
        "{ pixels, extra: 1 }": 'the model has no input "extra"',
        "{ pixels: null }": "needs a shape",
        "{ pixels: { ...pixels, shape: [1, 1, 8, 8.5] } }": "needs a shape",
        "{ pixels: { ...pixels, shape: [1, , 8, 8] } }": "needs a shape",
        "{ pixels: { ...pixels, data: new Int32Array(64) } }": "must be a Float32Array",
        "{ pixels: { ...pixels, data: Array(64).fill(0) } }": "must be a Float32Array",
        "{ pixels: { ...pixels, shape: Array(99).fill(1) } }": "has 4 axes, not 99",
        "{ pixels: { ...pixels, data: new Float32Array(99).subarray(35) } }": "worked",
    }
    calls = "".join(f"console.log(await outcome(() => model.run({feeds})));" for feeds in cases)
    printed = run_node(folder, f"const model = await create(); {calls}")
    assert [
        line for line, part in zip(printed, cases.values(), strict=True) if part not in line
    ] == []


def test_wrong_options_and_files_are_named(folder, tmp_path):
    export(DIGITS, tmp_path, target="wasm32", precision="strict")
    other = {kind: json.dumps(str(tmp_path / f"net.{kind}")) for kind in ("wasm", "weights")}
    cases = {
        "threads: -1": "BAD_ARGUMENT: threads must be from 0 to 1024, not -1",
        "weights: 'missing'": "BAD_WEIGHTS: cannot read the weights: ENOENT",
        "weights: weights.subarray(0, 99)": "BAD_WEIGHTS: the weights are cut short",
        "weights: Buffer.concat([weights, weights])": "BAD_WEIGHTS: the weights go on past",
        "weights: weights.map((x, at) => x ^ (at == 999))": "BAD_WEIGHTS: the weights are damaged",
        f"weights: {other['weights']}": "BAD_WEIGHTS: these weights belong to another export",
        f"code: {other['wasm']}, weights: {other['weights']}": "BAD_WEIGHTS: these weights belong",
        "code: weights": "BAD_ARGUMENT: this is not the code of an exported model",
        "code: code.subarray(0, 9999)": "UNSUPPORTED_CPU: the code is damaged",
        "code, weights: new Uint8Array(weights).buffer, threads: 1": "worked",
        "code, threads: 2": "worked",
    }
    source = """const [code, weights] = ["wasm", "weights"].map(
        (kind) => readFileSync(new URL(`net.${kind}`, import.meta.url)));"""
    source += "".join(f"console.log(await outcome(() => create({{ {o} }})));" for o in cases)
    printed = run_node(folder, source)
    assert [
        line for line, part in zip(printed, cases.values(), strict=True) if part not in line
    ] == []


def test_results_are_the_callers_and_forks_outlive_their_model(folder):
    source = """
        const model = await create({ threads: 2 }), twin = model.fork();
        const first = (await model.run({ pixels })).probabilities, before = [...first.data];
        model.close(), model.close();
        await twin.run({ pixels: { data: new Float32Array(64e4), shape: [1e4, 1, 8, 8] } });
        const isKept = `${first.data}` == before;
        console.log(twin.threads, first.shape, first.data.buffer.constructor.name, isKept);
        console.log(await outcome(() => model.run({ pixels })));
    """
    expected = ["2 [ 1, 10 ] ArrayBuffer true", "BAD_ARGUMENT: the model is closed"]
    assert run_node(folder, source) == expected


def test_memory_is_flat_and_idle_workers_sleep(folder):
    source = """
        const { Memory } = WebAssembly;
        let memory;
        WebAssembly.Memory = function (limits) { return memory = new Memory(limits); };
        const model = await create({ threads: 3 }), data = new Float32Array(64 * 50);
        async function after(calls) {
            for (let call = 0; call < calls; call++) {
                const count = 50 - call * 7 % 50, twin = model.fork(), shape = [count, 1, 8, 8];
                await twin.run({ pixels: { data: data.subarray(0, 64 * count), shape } });
                await outcome(() => twin.run({ pixels: { data, shape: [1] } }));
                twin.close();
            }
            return memory.buffer.byteLength;
        }
        console.log(await after(50) - await after(500));
        const rest = () => new Promise((resolve) => setTimeout(resolve, 300));
        await rest();
        const before = process.cpuUsage();
        await rest();
        console.log(process.cpuUsage(before).user < 100_000);
    """
    assert run_node(folder, source) == ["0", "true"]


def test_where_shared_memory_is_refused_there_is_one_thread(folder):
    source = """
        const { Memory } = WebAssembly;
        WebAssembly.Memory = function (limits) {
            if (limits.shared) throw new RangeError("could not allocate memory");
            return new Memory(limits);
        };
        const model = await create({ threads: 4 });
        console.log(model.threads, await outcome(() => model.run({ pixels })));
    """
    assert run_node(folder, source) == ["1 worked"]


def test_every_type_and_any_name(tmp_path):
    names = [
        "__proto__",
        "constructor",
        '"]; process.exit(7); //',
        "</script>\u2028*/`${1}`",
        "имя",
    ]
    net, feeds = Net(), {}
    for number, short in enumerate(PRIMITIVE.names):
        name = names[number] if number < len(names) else short
        feeds[name] = np.abs(floats(2, 3) * 9).astype(dtype_named(short))
        net.input(name, ["\n", 3], dtype_named(short))
    proto = net.model(*feeds)
    with Export(proto, tmp_path, "wasm32").start() as program:
        assert_same_bits(program.run(feeds), feeds)
    assert b"</script" not in (tmp_path / "net.mjs").read_bytes()


def test_the_types_accept_right_calls_and_refuse_wrong_ones(folder):
    tsc = Path(sys.prefix, "node_modules/typescript/bin/tsc")
    if not tsc.exists():
        pytest.skip("TypeScript is not installed; `make test-wasm` installs it")
    (folder / "use.mts").write_text("""
        import { create, ModelError } from "./net.mjs";
        const model = await create({ threads: 1, weights: new Uint8Array() });
        const outputs = await model.run({ pixels: { data: new Float32Array(), shape: [] } });
        const data: Float32Array = outputs.probabilities.data;
        // @ts-expect-error
        await model.run({ pixels: { data: new Int32Array(), shape: [] } });
        // @ts-expect-error
        outputs.logits;
        // @ts-expect-error
        model.flush();
        const isBad = (error: ModelError) => error.code === "BAD_SIZES";
    """)
    options = "--noEmit", "--strict", "--module", "nodenext", "--target", "es2022"
    subprocess.run([require_program("node"), tsc, *options, "use.mts"], cwd=folder, check=True)


def test_without_the_linker_the_extra_is_named(emery, monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(SystemExit, match=re.escape("extra `export`: pip install ziglang")):
        emery("export model.onnx --name net -o out --target wasm32")


def test_a_saved_model_cannot_hold_it(emery):
    with pytest.raises(SystemExit, match="`emery export` writes it"):
        emery("compile model.onnx -o m.emery --target wasm32")
