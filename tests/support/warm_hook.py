"""Answers the calls of Claude Code's plugin from forks of one process.

Each call is a new run of Python, and nine tenths of that run are imports. Here they are paid once for all tests.
"""

import ast
import atexit
import gc
import os
import select
import shlex
import shutil
import socketserver
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from unittest import mock

import psutil

_CLIENT = """
import _socket, os, sys
line = _socket.socket(_socket.AF_UNIX)
line.connect(sys.argv[1])
line.sendall(b"%a\\n" % ([os.getpid(), os.getcwd(), dict(os.environ), sys.argv[2]],) + sys.stdin.buffer.read())
line.shutdown(_socket.SHUT_WR)
while data := line.recv(1 << 16):
    sys.stdout.buffer.write(data)
"""


def use_warm_hook(sandbox, plugin):
    """Points an installed copy of the plugin at the warm process. Its MCP server starts as usual."""
    client = shlex.join([sys.executable, "-I", "-S", "-c", _CLIENT, _socket()])
    installed = shlex.quote(f"{plugin}/bin/better-compact")
    script = f'#!/bin/sh\ncase "$2" in --hook | --trim) exec {client} "$2" ;; esac\nexec {installed} "$@"\n'
    (program := sandbox.write(sandbox.root / "warm-hook", script)).chmod(0o700)
    sandbox.write(plugin / ".mcp.json", {"mcpServers": {"archive": {"command": str(program), "args": ["mcp"]}}})


@cache
def _socket():
    folder = tempfile.mkdtemp(prefix="bc-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    path, pipes = str(Path(folder, "hook")), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = subprocess.Popen([sys.executable, "-P", __file__, path], env={"HOME": folder}, **pipes)
    atexit.register(server.communicate)
    assert server.stdout.readline() == b"ready\n"
    return path


class _Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    request_queue_size = 64


def _serve(path):
    from click.testing import CliRunner

    from better_compact.cli import main
    from better_compact.formats.model_table import load_table
    from better_compact.hosts.claude_code import trimming

    class Call(socketserver.StreamRequestHandler):
        def handle(self):
            client, folder, environment, flag = ast.literal_eval(self.rfile.readline().decode())
            os.chdir(folder)
            # The hook finds its host among its own parents.
            psutil.Process.__init__.__defaults__ = (client,)
            with mock.patch.dict(os.environ, environment, clear=True), suppress(BrokenPipeError):
                time.tzset()
                if flag == "--trim":
                    self.wfile.write(trimming.answer(self.rfile.read()).encode())
                else:
                    self.wfile.write(CliRunner().invoke(main, ["claude", flag], input=self.rfile.read()).stdout_bytes)

    load_table()
    for module in ("cli", "hook", "fixed_part"):
        import_module(f"better_compact.hosts.claude_code.{module}")
    gc.freeze()
    with _Server(path, Call) as server:
        print("ready", flush=True)
        # The input closes when the tests end, however they end.
        while sys.stdin not in select.select([server, sys.stdin], [], [])[0]:
            server.handle_request()
            server.collect_children()


if __name__ == "__main__":
    _serve(sys.argv[1])
