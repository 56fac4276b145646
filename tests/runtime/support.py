"""Small models, and what the tests' own processes need to load and watch them."""

import gc
import mmap
from pathlib import Path

import numpy as np

from tests.support.net import Net, floats


def layers(count=6):
    net = Net()
    x = net.input("x", ["n", 256])
    for seed in range(count):
        x = net.Tanh(net.MatMul(x, floats(256, 256, seed=seed) / 16))
    return net.model(x)


def of_width(width):
    """Each width has code of its own."""
    net = Net()
    return net.model(net.Softmax(net.MatMul(net.input("x", ["n", 3]), np.ones((3, width), "f"))))


def resident():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def address_space():
    return int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE


def write_cgroups(root, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files["proc/self/cgroup"] = "4:cpu,cpuacct:/x\n3:memory:/x\n0::/a/b"
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
