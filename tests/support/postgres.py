"""A private PostgreSQL on loopback, or the one that JIANMU_TEST_POSTGRES names."""

import contextlib
import os
import pwd
import shutil
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

import psycopg

from tests.support import unavailable

PASSWORD = "s3cret-of-the-tests"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _programs():
    # Debian keeps the server's programs off the PATH.
    found = shutil.which("initdb") or max(
        Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
    )
    if found is None:
        unavailable("PostgreSQL is not installed, and JIANMU_TEST_POSTGRES names no server")
    return Path(found).resolve().parent


class Cluster:
    """A server in a temporary folder, which a test may stop and start. Use it with `with`."""

    def __init__(self):
        self._programs = _programs()
        self._folder = Path(tempfile.mkdtemp(prefix="jianmu-postgres-"))
        self._data = self._folder / "data"
        self.port = free_port()
        self.dsn = f"postgresql://jianmu:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        self._user = {}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(self._folder, nobody.pw_uid, nobody.pw_gid)
            self._user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def __enter__(self):
        try:
            self._create()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if (self._data / "postmaster.pid").exists():
            self.stop("immediate")
        shutil.rmtree(self._folder)

    def _run(self, program, *arguments, **options):
        command = [self._programs / program, "-D", self._data, *arguments]
        done = subprocess.run(
            command, cwd=self._folder, capture_output=True, text=True, **self._user, **options
        )
        assert done.returncode == 0, f"{program} failed: {done.stderr}\n{self.log()}"

    def _create(self):
        password_file = self._folder / "password"
        password_file.write_text(PASSWORD)
        password_file.chmod(0o644)
        login = ("--username=jianmu", "--auth=scram-sha-256", f"--pwfile={password_file}")
        self._run("initdb", *login, "--no-sync", "--encoding=UTF8", "--locale=C")
        with (self._data / "postgresql.conf").open("a") as settings:
            settings.write(
                f"listen_addresses = '127.0.0.1'\nport = {self.port}\n"
                "unix_socket_directories = ''\nmax_connections = 300\n"
            )

    def start(self):
        self._run("pg_ctl", "start", "--wait", "--log", self._folder / "log")

    def stop(self, mode="fast"):
        """`"immediate"` is a crash: the next start recovers from the write-ahead log."""
        self._run("pg_ctl", "stop", "--wait", "--mode", mode)

    def log(self):
        path = self._folder / "log"
        return path.read_text(errors="replace") if path.exists() else ""


@contextlib.contextmanager
def server():
    """Yield the DSN of a running server."""
    if dsn := os.environ.get("JIANMU_TEST_POSTGRES"):
        yield dsn
    else:
        with Cluster() as cluster:
            yield cluster.dsn


def fresh_url(dsn):
    """The URL of a new, empty store in a schema of its own."""
    return f"{dsn}{'&' if '?' in dsn else '?'}schema=test_{uuid.uuid4().hex}"


def sql(url, statement, *parameters):
    """Run a statement in the schema of a `fresh_url`, as an administrator would. Gives its rows."""
    dsn, _, rest = url.rpartition("schema=")
    with psycopg.connect(dsn[:-1], autocommit=True) as connection:
        connection.execute(f"SET search_path = {rest.partition('&')[0]}")
        cursor = connection.execute(statement, parameters or None)
        return cursor.fetchall() if cursor.description else []
