"""Headless Chromium, shared by the tests and the benchmark."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def find_chromium():
    return next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=QUIET)
        try:
            yield browser
        finally:
            browser.close()


def record_errors(page):
    """A list that fills with the page's script errors and breaches of its content security policy."""
    errors = []

    def on_console(message):
        # The browser itself logs each refused or failed request, which the page goes on to handle.
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            errors.append(message.text)

    page.on("console", on_console)
    page.on("pageerror", lambda error: errors.append(error.stack or error.message))
    return errors


def fits_the_screen(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")
