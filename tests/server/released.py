"""The streams in `saved/2.*`, and the events that go into them. Format 2 stored parts 0 to 3 of each."""

import numpy as np

_UNITS = {"unit": "user", "time": "at", "window": 200, "lateness": 10, "event_id": "id"}
_OBSERVED = {"outcomes": ["y"], "treatment": "d", "covariates": ["w"]}
_RANDOMISED = _OBSERVED | {"allocation": {"0": 0.5, "1": 0.5}}
SPECS = {
    "long": _OBSERVED,
    "taught": _OBSERVED | {"model": "plm", "schedule": "separate"},
    "clusters": _RANDOMISED | {"cluster": "shop", "segments": ["plan"]},
    "units": _RANDOMISED | _UNITS,
}
LATER_SPLIT = {"0": 0.25, "1": 0.75}  # of the randomised streams, from part 2 on


def part(name, number):
    """Values are rounded, so that the saved files compress."""
    size = 8000 if name == "long" else 300
    rng, serial = np.random.default_rng(number), number * size + np.arange(size)
    w = rng.integers(0, 8, size) / 8
    share = (0.5 if number < 2 else LATER_SPLIT["1"]) if "allocation" in SPECS[name] else 0.3 + 0.4 * w
    d = (rng.random(size) < share).astype(int)
    columns = {"y": np.round(d + 2 * w + rng.normal(size=size)), "d": d, "w": w}
    if name == "clusters":
        return columns | {
            "shop": number * 100 + 50 * d + serial % 50,
            "plan": np.array(["a", "b"])[serial % 2],
        }
    if name == "units":
        return columns | {"user": serial, "id": serial, "at": 1.7e9 + serial}
    return columns


def as_csv(columns):
    lines = [columns, *zip(*columns.values(), strict=True)]
    return "".join(",".join(map(str, line)) + "\n" for line in lines).encode()
