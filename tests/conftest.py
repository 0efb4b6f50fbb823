"""Fixtures that start real servers. Tests that share one use stream names of their own."""

import os
import shutil
from contextlib import ExitStack

import pytest

from tests.processes import PATIENT, RedisServer, Server


@pytest.fixture(scope="session")
def redis_program():
    if not shutil.which("redis-server"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("redis-server is not on the PATH")
    return "redis-server"


@pytest.fixture
def redis_server(redis_program, tmp_path):
    with RedisServer(tmp_path, redis_program) as running:
        yield running


@pytest.fixture
def redis_url(redis_server):
    return redis_server.url


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """`serve` with its defaults: SQLite, a worker, no key."""
    with Server(tmp_path_factory.mktemp("server"), **PATIENT) as running:
        yield running


@pytest.fixture
def start_server(tmp_path):
    """Starts `serve` with the given settings. The servers of one test share its SQLite store."""
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(Server(tmp_path, **PATIENT | settings))
