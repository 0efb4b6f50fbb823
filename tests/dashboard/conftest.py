import os

import pytest
from playwright.sync_api import expect

from tests.dashboard.browser import chromium, find_chromium, record_errors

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
    """Fails its test if a script raises, or if the page tries something that its policy forbids."""
    context = browser.new_context(viewport={"width": 1280, "height": 900}, locale="en-US")
    context.set_default_timeout(PATIENCE)
    opened = context.new_page()
    errors = record_errors(opened)
    yield opened
    context.close()
    assert errors == []
