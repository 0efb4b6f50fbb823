import gzip
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import orthostream
from benchmarks import shop
from orthostream import InputError
from orthostream.sources import lines
from tests.sources.rollup import RollUp
from tests.sources.samples import SOURCE, buyers, event, exposure, total_revenue
from tests.sources.scenario import UNTIL

PLAIN = {"experiment": "test-0", "control": "old", "outcomes": ["revenue"], "lookback": 0}


def test_an_export_in_any_order_equals_sql_and_the_past_removes_variance(tmp_path):
    events = shop.events(1000, tests=1, exposed=1, lateness=30 * shop.DAY)
    path = tmp_path / "events.ndjson.gz"
    path.write_bytes(gzip.compress("\n".join(map(json.dumps, events + events[:99])).encode(), 1))
    spec = shop.stream_spec(
        0, shop.SOURCE, segments="context.device.type", covariates=["context.device.type"]
    )
    result = orthostream.fit(path, until=UNTIL, **spec)
    RollUp(events).check("test-0", result.to_dict())
    assert [segment.level for segment in result.segments] == ["desktop", "mobile"]
    assert result.effects[0].variance_removed > 0.03
    assert result.status == "ready"


def test_every_kind_of_table_gives_the_same(tmp_path):
    events = buyers(0, 100)
    flat = pd.json_normalize(events)
    flat.to_csv(tmp_path / "events.csv", index=False)
    local = pd.to_datetime(flat["timestamp"], unit="s").dt.strftime("%d.%m.%Y %H:%M:%S")
    flat.assign(timestamp=local).to_csv(tmp_path / "local.csv", index=False)
    pq.write_table(pa.Table.from_pylist(events), tmp_path / "events.parquet")
    (tmp_path / "days").mkdir()
    for day in range(2):
        (tmp_path / "days" / f"{day}.json").write_text(json.dumps(events[day::2]))
    for table in (
        tmp_path / "days",
        events,
        flat,
        pd.DataFrame(events),
        pd.DataFrame([events[0] | {"context": {"os": "iOS"}, "tags": ["new"]}, *events[1:]]),
        tmp_path / "events.csv",
        tmp_path / "local.csv",
        tmp_path / "events.parquet",
    ):
        assert total_revenue(orthostream.fit(table, source=SOURCE, **PLAIN).to_dict()) == sum(range(100))


def as_posthog(event):
    """Its batch exports hold the properties as JSON text."""
    properties = event["properties"]
    flag = {
        "$feature_flag": properties.get("experiment_id"),
        "$feature_flag_response": properties.get("variation_id"),
    }
    exposed = "variation_id" in properties
    return {
        "event": "$feature_flag_called" if exposed else "purchase",
        "distinct_id": ("anon-" if exposed else "") + event["userId"],
        "timestamp": event["timestamp"],
        "properties": json.dumps(
            flag if exposed else properties | {"$anon_distinct_id": "anon-" + event["userId"]}
        ),
    }


def as_google_analytics(event):
    """BigQuery's export lists the parameters, each with a field for every type."""
    empty = {"string_value": None, "int_value": None, "double_value": None}
    return {
        "event_name": "experiment_impression" if "variation_id" in event["properties"] else "purchase",
        "event_timestamp": int(event["timestamp"] * 1e6),
        "user_pseudo_id": event["userId"],
        "event_params": [
            {"key": key, "value": empty | {"string_value" if isinstance(value, str) else "int_value": value}}
            for key, value in event["properties"].items()
        ],
    }


POSTHOG = {
    "unit": ["distinct_id", "properties.$anon_distinct_id"],
    "exposure": {
        "event": "$feature_flag_called",
        "experiment": "properties.$feature_flag",
        "arm": "properties.$feature_flag_response",
    },
    "metrics": {"revenue": {"event": "purchase", "value": "properties.total"}},
}
GOOGLE_ANALYTICS = {
    "unit": ["user_id", "user_pseudo_id"],
    "time": "event_timestamp",
    "event": "event_name",
    "exposure": {
        "event": "experiment_impression",
        "experiment": "event_params.experiment_id",
        "arm": "event_params.variation_id",
    },
    "metrics": {"revenue": {"event": "purchase", "value": "event_params.total"}},
}


@pytest.mark.parametrize("as_table", [list, pa.Table.from_pylist])
@pytest.mark.parametrize(
    ("source", "convert"), [(POSTHOG, as_posthog), (GOOGLE_ANALYTICS, as_google_analytics)]
)
def test_other_products_exports_work_by_naming_their_fields(source, convert, as_table):
    result = orthostream.fit(as_table([*map(convert, buyers(0, 100))]), source=source, **PLAIN)
    assert total_revenue(result.to_dict()) == sum(range(100))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"experiment": "test0"}, "Did you mean 'test-0'"),
        (
            {"source": SOURCE | {"exposure": {"event": "experiment viewed"}}},
            "Did you mean 'Experiment Viewed'",
        ),
        ({"source": SOURCE | {"unit": "user_id"}}, "Did you mean 'userId'"),
        ({"source": "shop"}, "source's own spec"),
        ({"experiment": None}, "give experiment"),
        ({"exclude": {"context": {"bot": True}}}, "'context.bot'"),
        ({"unit": "email"}, "set on the source"),
        ({"source": {"metrics": {"revenue": {"event": "E", "aggregate": "mean"}}}}, "give value"),
        ({"source": {"metrics": {"revenue": {"numerator": "a", "denominator": "b"}}}}, "no metric 'a'"),
    ],
)
def test_a_slip_is_refused_with_its_mend(change, words):
    with pytest.raises(InputError, match=words):
        orthostream.fit(buyers(0, 10), **{"source": SOURCE} | PLAIN | change)


def test_a_quantile_is_of_the_values_of_the_events_in_each_window():
    rng, events, values = np.random.default_rng(0), [], {"old": [], "new": []}
    for user in range(600):
        arm, start = ("old", "new")[user % 2], shop.START + user
        events.append(exposure(start, user, arm=arm))
        for delay, ms in zip((-5, 1, 2, 3, 500), rng.lognormal(5 + 0.3 * (user % 2), 0.5, 5), strict=True):
            events.append(event("Page Loaded", start + delay, user, ms=ms))
            values[arm] += [ms] if 0 <= delay <= 100 else []
    source = {"metrics": {"slow": {"event": "Page Loaded", "value": "properties.ms", "quantile": 0.9}}}
    spec = shop.stream_spec(0, source, outcomes=["slow"], window=100)
    (effect,) = orthostream.fit(events, **spec).effects
    new, old = (np.quantile(values[arm], 0.9, method="inverted_cdf") for arm in ("new", "old"))
    assert effect.unadjusted == pytest.approx(new - old)
    assert effect.ci[0] > 0


def test_json_that_only_python_writes_is_repaired_and_a_fault_is_named_with_its_row():
    body = b'{"batch": [{"a": NaN, "b": Infinity, "c": "\\ud83d"}, {}]}'
    assert lines.from_json(body) == (b'{"a": null, "b": "Infinity", "c": "?"}\n{}', 2)
    for body, words in (
        (b'[{}, {}, {"a": ]', "row 3: the JSON is malformed"),
        (b"{}\n7", "row 2: '7' is not an event"),
    ):
        with pytest.raises(InputError, match=words):
            lines.from_json(body)
