"""A UM-Bridge server of the tests' own, on a free local port."""

import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest

# serve_models would listen on every interface, so it is handed the test's own socket.
SERVER = """
import math, os, socket, sys, time
import numpy as np, umbridge
from aiohttp import web

class Model(umbridge.Model):
    def get_input_sizes(self, config): return [2, 1]
    def get_output_sizes(self, config): return [3, 1] if config.get("both") else [3]
    def supports_evaluate(self): return True
    def supports_gradient(self): return self.name == "reverse"
    def supports_apply_jacobian(self): return self.name == "tangent"
    def __call__(self, x, config):
        (a, b), (c,) = x
        if a == -1: return [[math.nan, 0, math.inf]]
        if a == -2: raise KeyError
        if a == -3: os._exit(1)
        if a == -4: time.sleep(1)
        if a == -5: return [[1.0]]
        return [[a * b, b * c, a * a], [a + c]][: 1 + config.get("both", 0)]
    def block(self, out, wrt, x):
        (a, b), (c,) = x
        rows = [[[b, a, 0], [0, c, b], [2 * a, 0, 0]], [[1, 0, 1]]][out]
        return np.array(rows)[:, [[0, 1], [2]][wrt]]
    def gradient(self, out, wrt, x, sens, config): return (sens @ self.block(out, wrt, x)).tolist()
    def apply_jacobian(self, out, wrt, x, vec, config):
        return (self.block(out, wrt, x) @ vec).tolist()

run_app = web.run_app
web.run_app = lambda app, port: run_app(app, sock=socket.socket(fileno=int(sys.argv[1])))
umbridge.serve_models([Model(name) for name in ("plain", "reverse", "tangent")], max_workers=2)
"""


class Server:
    def __init__(self):
        self.port = 0
        self.start()
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self):
        with socket.create_server(("127.0.0.1", self.port)) as listener:
            self.port, fd = listener.getsockname()[1], listener.fileno()
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            command = [sys.executable, "-c", SERVER, str(fd)]
            self.process = subprocess.Popen(command, pass_fds=[fd], **quiet)

    def stop(self):
        self.process.kill()
        self.process.wait()


@contextmanager
def serving():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        server = Server()
        try:
            yield server
        finally:
            server.stop()
