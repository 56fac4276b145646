"""Export the demo network as WebAssembly, and serve a page on which you draw a digit for it.

    pip install -e ".[export]"
    python examples/browser/serve.py [PORT]

Any web server will do for the same files.
"""

import contextlib
import functools
import http.server
import shutil
import subprocess
import sys
import tempfile
from importlib import resources
from pathlib import Path


class Handler(http.server.SimpleHTTPRequestHandler):
    # On Windows, the registry may give these another type.
    extensions_map = {".mjs": "text/javascript", ".wasm": "application/wasm"}  # noqa: RUF012

    def end_headers(self) -> None:
        # A browser offers shared memory, and so threads, only to a page with these two headers.
        self.send_header("Cross-Origin-Opener-Policy", "same-origin")
        self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
        super().end_headers()


def main(port: str = "8000") -> None:
    model = resources.files("emery") / "cli/demo_data/digits.onnx"
    with tempfile.TemporaryDirectory() as folder:
        export = ["export", str(model), "--target", "wasm32", "--name", "digits", "-o", folder]
        if subprocess.call([sys.executable, "-m", "emery", *export], stdout=subprocess.DEVNULL):
            sys.exit(1)
        for name in ("index.html", "main.mjs"):
            shutil.copy(Path(__file__).with_name(name), folder)
        handler = functools.partial(Handler, directory=folder)
        with http.server.ThreadingHTTPServer(("127.0.0.1", int(port)), handler) as server:
            print(f"Open http://127.0.0.1:{server.server_port}/", flush=True)
            with contextlib.suppress(KeyboardInterrupt):
                server.serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
