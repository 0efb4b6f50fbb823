"""Each feature through each interface, at a usual size and at ten times that.

`python -m benchmarks.features [GROUP or FEATURE ...]`, under four minutes. The library is warm, a command's time
includes its start, and HTTP is a server on SQLite, from the first request until the estimate has settled.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import uuid
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import polars as pl

import orthostream
from benchmarks import ab_tests, service, shop
from benchmarks.in_process import compile_kernels
from benchmarks.measuring import print_heading, print_row, processor_time
from benchmarks.model_designs import CASES
from orthostream.spec.models import MODELS

INTERFACES = "library", "command", "http"
_BATCH_ROWS, _DAY = 10_000, 86_400
_EVENTS_A_VISITOR = 25  # in the shop, roughly
_TEST = {"outcomes": ["revenue"], "treatment": "variant", "control": "A", "allocation": {"A": 0.5, "B": 0.5}}
_RAW = _TEST | {"unit": "user_id", "time": "time", "window": "7d"}
_UPLIFT = _TEST | {"model": "uplift", "covariates": ["before", "age"]}
Timed = Callable[[], object]


def users(n: int, seed: int, last_share: float = 0.5) -> pl.DataFrame:
    """Twenty days of a test. B's share is a half for the first ten, and then `last_share`."""
    rng, day = np.random.default_rng(seed), 20 * np.arange(n) / n
    arm = (rng.random(n) < np.where(day < 10, 0.5, last_share)).astype(int)
    return ab_tests.users(n, seed).with_columns(
        variant=pl.Series(["A", "B"]).gather(arm),
        time=pl.Series(shop.START + _DAY * day),
        age=pl.Series(rng.integers(18, 80, n)),
        weight=pl.Series(1 + rng.random(n)),
        country=pl.Series(rng.integers(20, size=n)).cast(str),
        team=pl.Series(2 * rng.integers(n // 20, size=n) + arm).cast(str),
        id=pl.Series(rng.permutation(n)).cast(str),
    )


@dataclass
class Bench:
    """One feature's input, at one size, and the ways to reach a server."""

    table: pl.DataFrame
    spec: dict
    folder: Path
    url: str
    client: orthostream.Client
    name: str = field(default_factory=lambda: uuid.uuid4().hex)

    def file(self, form: str = "parquet") -> Path:
        path = self.folder / f"table.{form}"
        if path.exists():
            return path
        if form == "xlsx":
            self.table.to_pandas().to_excel(path, index=False)
        elif form == "zip":
            with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                archive.writestr("table.csv", self.table.write_csv())
        else:
            getattr(self.table, f"write_{form}")(path)
        return path

    def run(self, *words: object) -> None:
        command = [Path(sys.executable).with_name("orthostream"), *map(str, words)]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise RuntimeError(done.stderr)

    def spec_flags(self) -> tuple[str, Path]:
        (path := self.folder / "spec.json").write_text(json.dumps(self.spec))
        return "--spec", path

    def request(self, method: str, path: str, **options: object) -> None:
        httpx.request(
            method, f"{self.url}/v1/streams/{self.name}/{path}", timeout=300, verify=False, **options
        ).raise_for_status()

    def create(self) -> None:
        self.client.create(self.name, self.client.infer_spec(self.table.head(1_000), **self.spec))

    def settle(self) -> None:
        service.settled(self.client, self.name, 1)

    def stream(self) -> None:
        self.create()
        for batch in self.table.iter_slices(_BATCH_ROWS):
            self.client.send(self.name, batch)
        self.settle()

    def estimator(self) -> orthostream.Estimator:
        estimator = orthostream.Estimator(**self.spec)
        estimator.update(self.table)
        estimator.estimate()
        return estimator


@dataclass
class Feature:
    """Each interface is a method, which prepares what it needs and returns the work to time."""

    spec: dict
    table: Callable[[int, int], pl.DataFrame] = users
    rows: int = 50_000


class Analysis(Feature):
    def library(self, bench: Bench) -> Timed:
        return partial(orthostream.fit, bench.table, **bench.spec)

    def command(self, bench: Bench) -> Timed:
        return partial(bench.run, "fit", bench.file(), *bench.spec_flags())

    def http(self, bench: Bench) -> Timed:
        return bench.stream


@dataclass
class Format(Feature):
    form: str = "csv"

    def library(self, bench: Bench) -> Timed:
        return partial(orthostream.fit, bench.file(self.form), **bench.spec)

    def command(self, bench: Bench) -> Timed:
        to = "--url", bench.url, "--stream", bench.name
        return partial(bench.run, "send", bench.file(self.form), *to, *bench.spec_flags())

    def http(self, bench: Bench) -> Timed:
        body = bench.file(self.form).read_bytes()
        return lambda: (bench.create(), bench.request("POST", "files", content=body), bench.settle())


class Planning(Feature):
    def library(self, bench: Bench) -> Timed:
        return partial(orthostream.plan, bench.table, detect="2%", **bench.spec)

    def command(self, bench: Bench) -> Timed:
        return partial(bench.run, "plan", bench.file(), "--detect", "2%", *bench.spec_flags())


class RowScores(Feature):
    def library(self, bench: Bench) -> Timed:
        return partial(orthostream.scores, bench.table, **bench.spec)


class Predicting(Feature):
    def library(self, bench: Bench) -> Timed:
        return partial(bench.estimator().predict, bench.table)

    def http(self, bench: Bench) -> Timed:
        bench.stream()
        batches = list(bench.table.iter_slices(_BATCH_ROWS))
        return lambda: [bench.client.predict(bench.name, batch) for batch in batches]


class Report(Feature):
    def library(self, bench: Bench) -> Timed:
        return bench.estimator()._repr_html_

    def command(self, bench: Bench) -> Timed:
        report = "--report", bench.folder / "report.html"
        return partial(bench.run, "fit", bench.file(), *bench.spec_flags(), *report)

    def http(self, bench: Bench) -> Timed:
        bench.stream()
        return partial(bench.request, "GET", "report")


class Moving(Feature):
    def library(self, bench: Bench) -> Timed:
        estimator, path = bench.estimator(), bench.folder / "saved"
        return lambda: (estimator.save(path), orthostream.Estimator.load(path).estimate())

    def command(self, bench: Bench) -> Timed:
        bench.stream()
        place = bench.folder / "exported", "--url", bench.url, "--stream"
        return lambda: (
            bench.run("export", *place, bench.name),
            bench.run("import", *place, f"{bench.name}-2"),
        )

    def http(self, bench: Bench) -> Timed:
        bench.stream()
        return lambda: bench.client.import_stream(f"{bench.name}-2", bench.client.export_stream(bench.name))


class Sourced(Feature):
    def library(self, bench: Bench) -> Timed:
        return partial(orthostream.fit, bench.file("ndjson"), **bench.spec)

    def command(self, bench: Bench) -> Timed:
        path = self._create(bench).file("ndjson")
        return lambda: (bench.run("send", path, "--url", bench.url, "--source", bench.name), bench.settle())

    def http(self, bench: Bench) -> Timed:
        send = partial(self._create(bench).client.send_span, bench.name, spans=[])
        bodies = [batch.write_ndjson().encode() for batch in bench.table.iter_slices(_BATCH_ROWS)]
        return lambda: (list(map(send, bodies)), bench.settle())

    def _create(self, bench: Bench) -> Bench:
        bench.client.create_source(bench.name, shop.SOURCE)
        bench.client.create(bench.name, bench.spec | {"source": bench.name})
        return bench


def _shop(n: int, seed: int) -> pl.DataFrame:
    events = shop.events(n // _EVENTS_A_VISITOR, seed)
    return pl.read_ndjson("\n".join(map(json.dumps, events)).encode(), infer_schema_length=5_000).drop(
        "integrations"
    )


def _model(name: str) -> Analysis:
    case = CASES[name]
    return Analysis(case.spec, lambda n, seed: pl.DataFrame(case.table(n, seed)), 5_000)


_QUANTILE = {"outcomes": [{"name": "revenue", "quantile": 0.95}]}
GROUPS: dict[str, dict[str, Feature]] = {
    "test": {
        "plain": Analysis(_TEST),
        "covariates": Analysis(_TEST | {"covariates": ["before", "age", "country"]}),
        "segments": Analysis(_TEST | {"segments": ["country"]}),
        "weights": Analysis(_TEST | {"weights": "weight"}),
        "quantile": Analysis(_TEST | _QUANTILE),
        "ramp": Analysis(_TEST | {"time": "time"}, partial(users, last_share=0.8)),
        "clusters": Analysis(_TEST | {"cluster": "team"}),
        "event-ids": Analysis(_TEST | {"event_id": "id"}),
        "units": Analysis(_RAW, ab_tests.events),  # with early results, since windows are open at the end
        "unit-quantile": Analysis(_RAW | _QUANTILE, ab_tests.events),
    },
    "model": {name: _model(name) for name in MODELS},
    "file": {
        "csv": Format(_TEST, ab_tests.users),
        "zip": Format(_TEST, ab_tests.users, form="zip"),
        "workbook": Format(_TEST, ab_tests.users, 10_000, "xlsx"),
    },
    "task": {
        "plan": Planning(_TEST | {"covariates": ["before"], "time": "time"}),
        "scores": RowScores(CASES["ate"].spec, _model("ate").table, 10_000),
        "predict": Predicting(_UPLIFT, rows=10_000),
        "report": Report(_RAW, ab_tests.events),
        "export-import": Moving(_RAW, ab_tests.events),
        "source": Sourced(shop.stream_spec(0, shop.SOURCE), _shop, 20_000),
    },
}


def _seconds(work: Timed, clock: Callable[[], float]) -> float:
    start = clock()
    work()
    return clock() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"a feature, or a group: {', '.join(GROUPS)}"
    )
    parser.add_argument("--through", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--processor", action="store_true", help="processor time, with the server's (Linux)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    features = {(group, name): feature for group, own in GROUPS.items() for name, feature in own.items()}
    if unknown := set(options.names).difference(*features):
        parser.error(
            f"nothing is named {min(unknown)}; choose from {', '.join(name for _, name in features)}"
        )

    clock = processor_time if options.processor else time.perf_counter
    compile_kernels()
    print_heading("feature", "rows", *options.through)
    with (
        service.running("sqlite") as url,
        orthostream.Client(url) as client,
        tempfile.TemporaryDirectory() as folder,
    ):
        on_table = partial(Bench, url=url, client=client)
        on_table(users(2_000, 0), _UPLIFT, Path(folder)).stream()  # the worker has started
        orthostream.fit(users(300_000, 0), **_TEST)  # and the kernels of large tables are loaded
        for (group, name), feature in features.items():
            if options.names and not {group, name} & set(options.names):
                continue
            tables = [feature.table(n, options.seed) for n in (feature.rows, 10 * feature.rows)]
            benches = [
                partial(on_table, table, feature.spec, Path(tempfile.mkdtemp(dir=folder))) for table in tables
            ]
            feature.library(benches[0]())()
            cells = []
            for interface in options.through:
                prepare = getattr(feature, interface, None)
                times = [_seconds(prepare(bench()), clock) for bench in benches if prepare]
                cells.append(", ".join(f"{seconds:.2f}" for seconds in times))
                for stream in client.streams():  # or the worker would checkpoint them during later rows
                    client.delete(stream["name"])
            print_row(name, f"{feature.rows:,}", *cells)
    print("\nSeconds for those rows, and for ten times as many.")


if __name__ == "__main__":
    main()
