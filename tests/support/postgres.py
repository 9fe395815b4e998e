"""A real PostgreSQL server of our own, on loopback, with a password and a throwaway folder."""

import atexit
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
import psycopg

from support.sandbox import wait_until

PASSWORD = "dummy-7e3a-sesame"
MISSING = "PostgreSQL's server is not installed: apt-get install postgresql"


def programs() -> Path | None:
    """Debian keeps them off the PATH."""
    found = [*Path("/usr/lib/postgresql").glob("*/bin/initdb"), *filter(None, [shutil.which("initdb")])]
    return Path(found[-1]).resolve().parent if found else None


class Postgres:
    def __init__(self, *, fsync=False):
        """Flushing guards against a loss of power. What a killed process has written survives without it."""
        self._fsync = fsync

    def __enter__(self):
        self._root = Path(tempfile.mkdtemp(prefix="bc-postgres-"))
        self._options = {"cwd": self._root, "env": {"HOME": str(self._root)}, "stdin": subprocess.DEVNULL}
        (self._root / "password").write_text(PASSWORD)
        # The server refuses to run as root.
        if os.geteuid() == 0:
            self._options |= {"user": "nobody", "extra_groups": []}
            for path in (self._root, self._root / "password"):
                shutil.chown(path, "nobody")
        setup = ["-D", "data", "-U", "agents", "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8", "--no-locale"]
        subprocess.run([programs() / "initdb", *setup, "--no-sync"], check=True, capture_output=True, **self._options)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"postgresql://agents:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        self.start()
        return self

    def __exit__(self, *_):
        self.send(signal.SIGCONT)
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait(60)
        shutil.rmtree(self._root)

    def start(self):
        command = [programs() / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        # Shared memory in its own folder, so that a kill leaves none behind.
        command += ["-c", "dynamic_shared_memory_type=mmap", "-c", f"fsync={self._fsync}"]
        with (self._root / "log").open("ab") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, **self._options)
        wait_until(lambda: _answers(self.url), 60, (self._root / "log").read_text)

    def send(self, number):
        """To each of the server's processes, which do not share a process group."""
        if self._process.poll() is not None:
            return []
        # So that it starts no more of them meanwhile.
        self._process.send_signal(signal.SIGSTOP)
        first = psutil.Process(self._process.pid)
        processes = [*first.children(), first]
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        return processes

    def kill(self):
        processes = self.send(signal.SIGKILL)
        self._process.wait()
        wait_until(lambda: all(map(_is_gone, processes)))

    def connect(self):
        return psycopg.connect(self.url, autocommit=True)

    def sql(self, statement, values=None):
        with self.connect() as db:
            cursor = db.execute(statement, values)
            return cursor.fetchall() if cursor.description else []

    def dump(self):
        """Every row of ours, by table."""
        with self.connect() as db:
            tables = db.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'better_compact'").fetchall()
            return {name: sorted(db.execute(f"TABLE better_compact.{name}"), key=repr) for (name,) in tables}


@contextmanager
def pgbouncer(server):
    """Gives the URL of a real pooler in transaction mode, whose clients take turns on two connections."""
    from support.hosts.base import require

    program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
    require(program, "PgBouncer is not installed: apt-get install pgbouncer")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = server.url.replace(f":{server.port}/", f":{port}/")
    with tempfile.TemporaryDirectory(prefix="bc-pgbouncer-") as root:
        Path(root).chmod(0o755)
        Path(root, "users").write_text(f'"agents" "{PASSWORD}"\n')
        Path(root, "pooler.ini").write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={server.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = scram-sha-256\nauth_file = users\n"
            "pool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n"
        )
        as_nobody = {"user": "nobody", "extra_groups": []} if os.geteuid() == 0 else {}
        with subprocess.Popen([program, "-q", "pooler.ini"], cwd=root, env={}, **as_nobody) as process:
            try:
                wait_until(lambda: _answers(url))
                yield url
            finally:
                process.kill()


def _answers(url):
    with suppress(psycopg.OperationalError), psycopg.connect(url) as db:
        return db.execute("SELECT 1").fetchall()
    return None


def _is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def empty_server():
    """The one server of this test process, running, and with nothing of ours in it."""
    from support.hosts.base import require

    require(programs(), MISSING)
    server = _shared()
    server.send(signal.SIGCONT) or server.start()
    server.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'better-compact'")
    server.sql("DROP SCHEMA IF EXISTS better_compact CASCADE")
    return server


@cache
def _shared():
    server = Postgres().__enter__()
    atexit.register(server.__exit__)
    return server
