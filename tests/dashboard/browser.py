"""Headless Chromium, shared by the tests and the benchmark."""

import shutil
from contextlib import contextmanager

from axe_playwright_python.sync_playwright import Axe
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
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=find_chromium(), args=QUIET) as browser,
    ):
        yield browser


@contextmanager
def new_page(browser, patience):
    """Fails if a script raises, or if the page tries something that its policy forbids."""
    with browser.new_context(viewport={"width": 1280, "height": 900}, locale="en-US") as context:
        context.set_default_timeout(patience)
        page = context.new_page()
        errors = record_errors(page)
        yield page
    assert errors == []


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


def serious_violations(page):
    """What axe-core finds, as its rule and the element."""
    found = Axe().run(page).response["violations"]
    serious = [violation for violation in found if violation["impact"] in ("serious", "critical")]
    return [(violation["id"], node["html"]) for violation in serious for node in violation["nodes"]]


def cut_labels(page):
    """The texts that run off the screen, or past the edge of something that hides the rest."""
    return page.evaluate(
        """() => {
            const texts = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
            const [range, cut] = [document.createRange(), []];
            for (let text; (text = texts.nextNode()); ) {
                if (text.parentElement.closest("thead, pre") || !text.parentElement.checkVisibility()) continue;
                range.selectNode(text);
                let edge = innerWidth;
                for (let above = text.parentElement; above; above = above.parentElement)
                    if (getComputedStyle(above).overflowX === "hidden")
                        edge = Math.min(edge, above.getBoundingClientRect().right);
                if (range.getBoundingClientRect().right > edge + 1) cut.push(text.data);
            }
            return document.documentElement.scrollWidth > innerWidth ? ["the page", ...cut] : cut;
        }"""
    )
