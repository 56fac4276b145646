"""A script: Khronos's parser, from a request on standard input to JSON on standard output."""

import json
import resource
import sys
from typing import Any


def _plain(item: Any, identifier: type) -> Any:
    if isinstance(item, identifier):
        return {"name": item}
    if isinstance(item, list | tuple):
        return [_plain(part, identifier) for part in item]
    return item.tolist() if hasattr(item, "tolist") else item


def main() -> None:
    request = json.load(sys.stdin)
    sys.path[:] = request["path"]
    import nnef

    def plain(items: dict[str, Any]) -> dict[str, Any]:
        return {key: _plain(item, nnef.Identifier) for key, item in items.items()}

    limits = {
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_CPU: request["seconds"],
        resource.RLIMIT_DATA: request["bytes"],
    }
    for limit, most in limits.items():
        ceiling = resource.getrlimit(limit)[1]
        resource.setrlimit(limit, (most if ceiling < 0 else min(most, ceiling), ceiling))
    try:
        graph = nnef.parse_string(request["graph"], request["quant"], lowered=request["lowered"])
    except nnef.Error as error:
        json.dump({"error": str(error)}, sys.stdout)
        return
    reply = {
        "inputs": graph.inputs,
        "outputs": graph.outputs,
        "operations": [
            [op.name, plain(op.inputs | op.attribs), list(plain(op.outputs).values()), op.dtype]
            for op in graph.operations
        ],
        "quantizations": {
            n: plain(t.quantization) for n, t in graph.tensors.items() if t.quantization
        },
    }
    json.dump(reply, sys.stdout)


if __name__ == "__main__":
    main()
