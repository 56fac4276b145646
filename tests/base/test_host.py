"""The cores and caches that are read from a fake `/sys`."""

import ctypes
import os

import pytest

from emery.base import host
from emery.base.target import current_target, host_targets, named_target
from emery.executable.code import LoadedCode
from emery.export.library.cores import count_cores_routine
from tests.codegen.test_linker import linked

ADJACENT = ["0-1", "0-1", "2-3", "2-3"]
INTERLEAVED = ["0,2", "1,3", "0,2", "1,3"]
HYBRID = ["0-1", "0-1", "2", "3"]


def write_cpus(root, siblings, caches=()):
    files = {f"cpu{cpu}/{host.SIBLINGS_FILE}": text for cpu, text in enumerate(siblings)}
    for index, texts in enumerate(caches):
        for name, text in zip(("level", "size", "shared_cpu_list"), texts, strict=True):
            files[f"cpu0/cache/index{index}/{name}"] = text
    for name, text in files.items():
        path = root / host.CPU_FOLDER.lstrip("/") / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("siblings", "allowed", "expected"),
    [
        (ADJACENT, {0, 1, 2, 3}, 2),
        (ADJACENT, {2, 3}, 1),
        (ADJACENT, {1, 2}, 2),
        (INTERLEAVED, {0, 1}, 2),
        (INTERLEAVED, {1, 3}, 1),
        (HYBRID, {0, 1, 2, 3}, 3),
        (["", "many"], {0, 1, 2}, 3),
    ],
)
def test_the_default_thread_count_is_of_cores(tmp_path, monkeypatch, siblings, allowed, expected):
    write_cpus(tmp_path, siblings)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: allowed, raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert host.default_threads(tmp_path) == expected


@pytest.mark.parametrize("are_siblings", [True, False])
def test_an_export_counts_cores_too(tmp_path, are_siblings):
    allowed = os.sched_getaffinity(0)
    write_cpus(tmp_path, [f"0-{max(allowed)}"] * (max(allowed) + 1) if are_siblings else [])
    routine = count_cores_routine(target := current_target(), str(tmp_path))
    code = LoadedCode(linked(routine, target))
    count = ctypes.CFUNCTYPE(ctypes.c_int64)(code.addresses[routine.symbol])()
    assert count == (1 if are_siblings else len(allowed))


@pytest.mark.parametrize(
    ("siblings", "size", "sharers", "kibibytes"),
    [
        (ADJACENT, "1280K", "0-1", 1280),
        (INTERLEAVED, "512K", "0,2", 512),
        (["0", "1", "2", "3"], "2048K", "0-3", 512),
        (ADJACENT, "large", "0-1", 0),
    ],
)
def test_a_cores_share_of_the_l2_cache(tmp_path, siblings, size, sharers, kibibytes):
    first, last = (1, "32K", siblings[0]), (3, "32768K", "0-3")
    write_cpus(tmp_path, siblings, [first, first, (2, size, sharers), last])
    assert host.l2_bytes(tmp_path) == kibibytes * 1024


@pytest.mark.parametrize(("found", "expected"), [(2**21, 2**21), (0, 2**19)])
def test_only_the_hosts_best_target_has_its_cache(tmp_path, monkeypatch, found, expected):
    assert host.l2_bytes(tmp_path) == 0
    monkeypatch.setattr(host, "l2_bytes", lambda: found)
    best, *others = host_targets.__wrapped__().values()
    assert best.l2_bytes == (expected if others else 2**19)
    assert {target.l2_bytes for target in (*others, named_target("x86-64-avx512"))} == {2**19}
