"""The shop's tests as an analyst would work them out in SQL, sharing no code with the projection."""

import json

import duckdb
import pyarrow as pa

from benchmarks.shop import DAY, WINDOW

_EVENTS = """
CREATE TABLE raw AS SELECT DISTINCT ON (j->>'messageId')
    j->>'userId' AS login, j->>'anonymousId' AS device, j->>'event' AS name,
    epoch_ms((j->>'timestamp')::TIMESTAMPTZ) / 1000 AS t,
    j->>'$.properties.experiment_id' AS experiment, j->>'$.properties.variation_id' AS arm,
    try_cast(j->>'$.properties.total' AS DOUBLE) AS total, (j->>'$.properties.ms')::DOUBLE AS ms,
    (j->>'$.properties.price')::DOUBLE AS price,
    j->>'$.context.device.type' AS kind, coalesce((j->>'$.context.traits.bot')::BOOL, false) AS bot
FROM (SELECT line::JSON AS j FROM lines);
CREATE TABLE logins AS SELECT device, min(login) AS login, min(t) AS t FROM raw WHERE login NOT NULL GROUP BY 1;
CREATE TABLE events AS SELECT raw.*, coalesce(raw.login, logins.login, device) AS person, logins.t AS joined
FROM raw LEFT JOIN logins USING (device) WHERE NOT (bot AND {without_bots})
"""
_UNITS = f"""
CREATE TABLE units AS
WITH exposures AS (
    SELECT DISTINCT ON (experiment, person) experiment, person, arm, t AS start,
        CASE WHEN joined <= t THEN person ELSE device END AS known_as
    FROM events WHERE name = 'Experiment Viewed' ORDER BY t
), lives AS (
    SELECT x.*, e.* EXCLUDE (experiment, person, arm), e.t - start BETWEEN 0 AND {WINDOW} AS inside,
        min(e.t) FILTER (name = 'Cart Viewed' AND e.t >= start) OVER (PARTITION BY x.experiment, person) AS cart,
        start - e.t BETWEEN 1e-6 AND {14 * DAY}
            AND known_as = CASE WHEN login NOT NULL OR joined <= start THEN person ELSE device END AS earlier
    FROM exposures x JOIN events e USING (person)
)
SELECT experiment, arm, start,
    coalesce(sum(total) FILTER (inside AND name = 'Order Completed'), 0) AS revenue,
    count(*) FILTER (inside AND name = 'Order Completed') AS orders,
    (count(*) FILTER (inside AND name = 'Order Completed' AND t > cart) > 0)::INT AS checkout,
    (count(*) FILTER (name = 'Page Loaded' AND t - start BETWEEN {DAY} AND {2 * DAY}) > 0)::INT AS returned,
    max(ms) FILTER (inside AND name = 'Page Loaded' AND kind = 'mobile') AS slowest,
    coalesce(sum(price) FILTER (inside AND name = 'Product Viewed'), 0) AS browsed,
    coalesce(sum(total) FILTER (earlier AND name = 'Order Completed'), 0) AS revenue_before
FROM lives GROUP BY experiment, person, arm, start
"""
_MEANS = """
SELECT experiment, arm, count(*) AS n, avg(revenue) AS revenue, avg(orders) AS orders,
    sum(revenue) / sum(orders) AS basket, avg(checkout) AS checkout, avg(returned) AS returned,
    avg(slowest) AS slowest, avg(browsed) AS browsed
FROM units GROUP BY ALL
"""
LATE_METRIC = {"browsed": {"event": "Product Viewed", "value": "properties.price"}}


class RollUp:
    def __init__(self, events, without_bots=False):
        self._database = database = duckdb.connect(
            config={"threads": 1, "autoinstall_known_extensions": False}
        )
        database.register("lines", pa.table({"line": [json.dumps(event) for event in events]}))
        database.execute(_EVENTS.format(without_bots=without_bots))
        database.execute(_UNITS)
        means = database.sql(_MEANS).to_arrow_table().to_pylist()
        self._means = {(row["experiment"], row["arm"]): row for row in means}

    def units(self, experiment):
        query = "SELECT * FROM units WHERE experiment = ? ORDER BY start"
        return self._database.sql(query, params=[experiment]).to_arrow_table().to_pydict()

    def check(self, experiment, result):
        """A closed stream's result, as JSON, has the same units and the same differences in means."""
        old, new = self._means[experiment, "old"], self._means[experiment, "new"]
        counts = {arm["arm"]: arm["count"] for arm in result["arms"]}
        assert counts == {"old": old["n"], "new": new["n"]}, (experiment, counts, old["n"], new["n"])
        for effect in result["effects"]:
            expected = new[effect["outcome"]] - old[effect["outcome"]]
            assert abs(effect["unadjusted"] - expected) < 1e-8, (experiment, effect, expected)
