"""The dashboard: the delay from event to chart, the time to open a long stream, and what viewers cost ingest.

The first two run in headless Chromium. A hundred tabs would load the machine more than the server, so those
viewers are plain connections that make the page's requests on the page's schedule.
"""

import argparse
import asyncio
import multiprocessing
import statistics
import time
from bisect import bisect_left
from contextlib import contextmanager
from functools import partial
from urllib.parse import urlsplit

from benchmarks import service
from benchmarks.measuring import Workload, print_heading, print_row
from tests.dashboard.browser import chromium

_PAGE = "/#/streams/benchmark"
_STREAM = "/v1/streams/benchmark"
_REQUESTS_A_SECOND = 50

# Notes [observations charted, time] on the frame after each change, by when it has been painted.
_WATCH_CHART = """
window.charted = [];
new MutationObserver(() => {
  const label = document.querySelector(".plot")?.ariaLabel;
  const n = Number(label?.match(/up to ([\\d,]+)/)[1].replaceAll(",", ""));
  const complete = Boolean(document.querySelector(".panel"));
  if (n && complete) requestAnimationFrame(() => charted.push([n, Date.now() / 1000]));
}).observe(document, { subtree: true, childList: true, attributeFilter: ["aria-label"] });
"""


@contextmanager
def _watched_page(browser):
    with browser.new_context(viewport={"width": 1280, "height": 900}, locale="en-US") as context:
        page = context.new_page()
        page.add_init_script(_WATCH_CHART)
        yield page


def _await_charted(page, n: int) -> list[list[float]]:
    page.locator(f".plot[aria-label*='up to {n:,} ']").wait_for()
    page.locator(".panel").first.wait_for()
    page.wait_for_timeout(200)
    return page.evaluate("charted")


def delays(browser, work: Workload, rate: int, seconds: int) -> list[float]:
    """For each request, from just before it is sent until the chart holds its last event."""
    size = rate // _REQUESTS_A_SECOND
    requests = list(work.parts(size * _REQUESTS_A_SECOND * seconds, size))
    with service.warm_stream(work) as (client, url), _watched_page(browser) as page:
        client.send("benchmark", work.sample(rate, part=len(requests)))  # there is no chart before a refit
        page.goto(url + _PAGE)
        _await_charted(page, rate)
        start = time.time()
        due = [start + index / _REQUESTS_A_SECOND for index in range(len(requests))]
        for moment, events in zip(due, requests, strict=True):
            time.sleep(max(moment - time.time(), 0))  # a late request is still timed from when it was due
            client.send("benchmark", events)
        counts, times = zip(*_await_charted(page, rate + size * len(requests)), strict=True)
    return [times[bisect_left(counts, rate + size * index)] - sent for index, sent in enumerate(due, 1)]


def openings(browser, work: Workload, n: int, repeats: int) -> list[float]:
    """From navigation, with nothing in the browser's cache, to the painted chart and health panel."""
    seconds = []
    with service.warm_stream(work) as (client, url):
        for events in work.parts(n, 100_000):
            client.send("benchmark", events)
        service.settled(client, "benchmark", n)
        for _ in range(repeats):
            with _watched_page(browser) as page:
                start = time.time()
                page.goto(url + _PAGE)
                seconds.append(_await_charted(page, n)[0][1] - start)
    return seconds


async def _get(url: str, path: str, on_data) -> None:
    address = urlsplit(url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    head = f"Host: {address.netloc}\r\nAccept-Encoding: gzip\r\nConnection: close"
    writer.write(f"GET {_STREAM}{path} HTTP/1.1\r\n{head}\r\n\r\n".encode())
    if b" 200 " not in (status := await reader.readline()):
        raise RuntimeError(f"GET {path} was answered {status!r}")
    while data := await reader.read(2**20):
        on_data(data)
    writer.close()


async def _view(url: str, phase: float, connected: asyncio.Event) -> None:
    """One open page, as static/pages/feed.js behaves."""
    n = 0

    def on_result(data: bytes) -> None:
        nonlocal n
        connected.set()
        digits = data.rpartition(b'data: {"n":')[2].partition(b",")[0]
        n = int(digits) if digits.isdigit() else n

    async def poll(path: str, every: float) -> None:
        fetched_at, fetched_n = time.monotonic() - phase * every, 0
        await asyncio.sleep(phase)
        while True:
            if (path and n > 2 * fetched_n) or time.monotonic() - fetched_at >= every:
                fetched_at, fetched_n = time.monotonic(), n
                await _get(url, path, len)
            await asyncio.sleep(1)

    await asyncio.gather(
        _get(url, "/live", on_result), poll("", 3), poll("/diagnostics", 10), poll("/history", 15)
    )


def _run_viewers(url: str, count: int, ready) -> None:
    async def run() -> None:
        connections = [asyncio.Event() for _ in range(count)]
        viewers = asyncio.gather(*(_view(url, k / count, event) for k, event in enumerate(connections)))
        for connection in connections:
            await connection.wait()
        ready.set()
        await viewers

    asyncio.run(run())


@contextmanager
def _viewers(count: int, url: str):
    processes = multiprocessing.get_context("spawn")
    ready = processes.Event()
    viewers = processes.Process(target=_run_viewers, args=(url, count, ready))
    viewers.start()
    try:
        if not ready.wait(60):
            raise RuntimeError("the viewers did not connect")
        yield
        if not viewers.is_alive():
            raise RuntimeError("the viewers did not last the whole run")
    finally:
        viewers.terminate()
        viewers.join()


def slowdown(ingest, viewers: int, repeats: int) -> str:
    """Runs with and without viewers alternate, so that a machine's drift falls on both."""
    pairs = [(ingest().rate, ingest(beside=partial(_viewers, viewers)).rate) for _ in range(repeats)]
    alone, watched = map(statistics.median, zip(*pairs, strict=True))
    losses = [1 - after / before for before, after in pairs]
    spread = f"pairs of runs {min(losses):.0%} to {max(losses):.0%}"
    return f"{1 - watched / alone:.1%}: {alone:,.0f} to {watched:,.0f} events/s ({spread})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=int, default=1_000, help="events a second while timing the chart")
    parser.add_argument("--seconds", type=int, default=120, help="how long to keep that up")
    parser.add_argument("--long", type=int, default=10_000_000, help="events in the stream that is opened")
    parser.add_argument("--viewers", type=int, default=100)
    parser.add_argument("--batched", type=int, default=4_000_000, help="events in each run of Arrow batches")
    parser.add_argument("--single", type=int, default=15, help="seconds in each run of single events")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=["delay", "opening", "viewers"])
    options = parser.parse_args()
    work = Workload()
    print_heading("on Redis, 20 covariates", "measured", "target")
    with chromium() as browser:
        if options.only in (None, "delay"):
            each = sorted(delays(browser, work, options.rate, options.seconds))
            figures = f"median {statistics.median(each):.2f} s, p99 {each[int(0.99 * len(each))]:.2f} s"
            print_row(f"event to chart at {options.rate:,}/s", f"{figures}, worst {each[-1]:.2f} s", "1 s")
        if options.only in (None, "opening"):
            each = openings(browser, work, options.long, options.repeats)
            figures = f"first {each[0]:.2f} s, median {statistics.median(each):.2f} s"
            print_row(f"opening a stream of {options.long:,}", figures, "1 s")
    if options.only in (None, "viewers"):
        for name, ingest in {
            "Arrow batches": partial(service.batches, work, options.batched, "arrow"),
            "single events": partial(service.single_events, work, options.single),
        }.items():
            loss = slowdown(ingest, options.viewers, options.repeats)
            print_row(f"ingest lost to {options.viewers} viewers, {name}", loss, "10%")


if __name__ == "__main__":
    main()
