"""A plain hook and a tool write to the ORM, in a real Django view and in a real Celery worker."""

import contextlib
import os
import sqlite3
import subprocess
import sys

import httpx
import pytest
from celery import Celery

from tests.assistant.scripts import entry
from tests.real.redis_state.servers import RedisServer
from tests.real.servers import ROOT, RealServer
from tests.support.formats import CHAT
from tests.support.scripted import Call

ENTRIES = ["before for ada", "ended with tool_calls", "booked Oban", "before for ada", "ended with stop"]


class Site(RealServer):
    def __init__(self, **variables):
        super().__init__()
        self.environment = {**os.environ, "PYTHONPATH": str(ROOT), **variables}
        self.start(
            [sys.executable, "-m", "tests.real.django_site", str(self.port)], "/health", self.environment
        )

    def get(self, path):
        return httpx.get(self.url + path, trust_env=False, timeout=60).raise_for_status()

    def entries(self):
        with contextlib.closing(sqlite3.connect(self.environment["SITE_DATABASE"])) as database:
            return [text for [text] in database.execute("select text from shop_entry order by id")]


class Worker(RealServer):
    def __init__(self, environment):
        command = "-m celery -A tests.real.django_site worker --pool prefork --concurrency 2 --without-mingle"
        self.process = subprocess.Popen(
            [sys.executable, *command.split()], env=environment, start_new_session=True
        )


@pytest.fixture(scope="module")
def broker():
    with RedisServer() as server:
        yield server


@pytest.fixture
def site(serve, broker, tmp_path):
    model = serve(*[entry(CHAT, turn) for turn in (Call("a", "book"), "Done.")] * 2)
    with Site(
        SITE_DATABASE=str(tmp_path / "db.sqlite3"), SITE_BROKER=broker.url, SITE_MODEL=model.url
    ) as site:
        yield site


def check_rollback_and_commit(site, answer):
    """Only writes on the caller's own connection are seen in its transaction and undone with it."""
    for undo, kept in ((True, []), (False, ENTRIES)):
        result = answer(undo)
        assert (result["reply"]["content"], result["seen"], site.entries()) == ("Done.", len(ENTRIES), kept)
    return result


def test_a_view(site):
    check_rollback_and_commit(site, lambda undo: site.get("/ask?user=ada" + "&undo" * undo).json())


def test_a_streaming_view(site):
    assert (site.get("/stream?user=ada").text, site.entries()) == ("Done.", ENTRIES)


def test_a_task_in_a_forked_worker(site, broker):
    with Worker(site.environment) as worker, Celery(broker=broker.url, backend=broker.url) as app:
        result = check_rollback_and_commit(site, lambda undo: app.send_task("answer", ["ada", undo]).get(120))
    assert result["process"] not in (worker.process.pid, os.getpid())
