import os
import uuid

import pytest
from playwright.sync_api import expect

from tests.dashboard.browser import chromium, find_chromium, new_page
from tests.dashboard.site import running_site

PATIENCE = 120_000  # milliseconds: a server's first refit may have to compile the estimator
expect.set_options(timeout=PATIENCE)


@pytest.fixture(scope="package")
def browser():
    if not find_chromium():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there is no chromium on PATH")
    with chromium() as started:
        yield started


@pytest.fixture
def page(browser):
    with new_page(browser, PATIENCE) as opened:
        yield opened


@pytest.fixture(scope="package")
def shared_site(redis_program, tmp_path_factory):
    with running_site(tmp_path_factory.mktemp("site"), redis_program) as running:
        yield running


@pytest.fixture
def site(shared_site):
    """Two replicas on Redis behind a proxy, which sends each test to the other one."""
    shared_site.move()
    return shared_site


@pytest.fixture
def name():
    return f"page-{uuid.uuid4().hex[:8]}"
