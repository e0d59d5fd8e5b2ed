"""The code of docs/recipes.md, behind the sidecar, before a real PostgreSQL and a real Redis."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg
import pytest
import redis

from tests.interop.clients import program, without_proxies
from tests.interop.servers import serving
from tests.support.wire import eventually, free_port, reply, request

CODE = "".join(
    re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/recipes.md").read_text(), re.DOTALL)
)


@contextmanager
def postgres():
    """Its URL. It refuses to run as root."""
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None) or Path(program("initdb")).parent
    folder, port = Path(tempfile.mkdtemp()), free_port()
    as_user = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"] * (os.getuid() == 0)
    url = f"postgresql://test@127.0.0.1:{port}/postgres"

    def is_ready():
        with suppress(psycopg.OperationalError), psycopg.connect(url):
            return True

    try:
        if as_user:
            shutil.chown(folder, "nobody")
        initdb = [
            programs / "initdb",
            "--no-sync",
            "--auth=trust",
            "--username=test",
            "--locale=C.UTF-8",
            "data",
        ]
        subprocess.run([*as_user, *initdb], cwd=folder, check=True, capture_output=True)
        command = [*as_user, programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", port, "-k", ""]
        with serving(command, port, folder):
            eventually(is_ready, "PostgreSQL")
            yield url
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="module")
def databases(tmp_path_factory):
    port = free_port()
    command = [program("redis-server"), "--bind", "127.0.0.1", "--port", port, "--save", ""]
    with postgres() as url, serving(command, port, tmp_path_factory.mktemp("redis")):
        yield {"DATABASE_URL": url, "REDIS_URL": f"redis://127.0.0.1:{port}"}


def test_the_deadline_reaches_both_databases_and_a_call(databases, start, service, tmp_path):
    port = free_port()
    calls = f"{{listen: 0, dependencies: {{inventory: {{upstream: '{service.url}'}}}}}}"
    config = f"grace: 1m\noutbound: {calls}"
    sidecar = start(config, f"http://127.0.0.1:{port}")
    (tmp_path / "recipes.py").write_text(CODE)
    variables = without_proxies(http_proxy=f"http://127.0.0.1:{sidecar.outbound_port}", **databases)
    with (
        serving([sys.executable, "-m", "uvicorn", "recipes:app", "--port", port], port, tmp_path, variables),
        psycopg.connect(databases["DATABASE_URL"], autocommit=True) as database,
        redis.from_url(databases["REDIS_URL"]) as cache,
    ):
        cache.rpush("jobs", "one")
        assert sidecar.ask("GET /next-job").json == ["jobs", "one"]
        assert sidecar.ask("GET /report?seconds=0.01").status == 200

        for path in ("/report?seconds=600", "/next-job"):
            assert sidecar.ask(f"GET {path}", "X-Deadline-Ms: 500").status == 504
        eventually(lambda: sidecar.metric("inner_timeouts_total") + sidecar.metric("late_replies_total") == 2)
        assert not database.execute("SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep'").fetchall()
        eventually(lambda: cache.info()["blocked_clients"] == 0)

        caller = sidecar.send(request("GET /orders/7", "X-Deadline-Ms: 9000"))
        call = service.accept()
        assert 0 < int(call.read_message()["X-Deadline-Ms"]) < 9000
        call.send(reply(b"3"))
        assert caller.read_message().body == b"3"
