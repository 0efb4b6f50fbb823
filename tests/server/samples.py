"""Events and specs for the service's tests."""

import asyncio
from contextlib import suppress

import numpy as np

from benchmarks.designs import DESIGNS, spec_for
from benchmarks.measuring import MEDIA_TYPES, encode
from orthostream import Estimator
from orthostream_server.errors import StoreUnavailable

SPEC = spec_for(5)
EXPERIMENT = SPEC | {"allocation": {"0": 0.5, "1": 0.5}}


def table(n, seed=0, randomised=False):
    return DESIGNS["smooth"].sample(n, 5, seed, randomised)


def rows(n, seed=0):
    columns = {name: values.tolist() for name, values in table(n, seed).items()}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def joined(tables):
    return {name: np.concatenate([part[name] for part in tables]) for name in tables[0]}


def create(server, name, spec=SPEC):
    """The new stream's path."""
    response = server.http.put(f"/v1/streams/{name}", json=spec)
    assert response.status_code == 201, response.text
    return f"/v1/streams/{name}"


def post(server, path, columns, form="arrow", key=None, to="events"):
    headers = {"Content-Type": MEDIA_TYPES[form]} | ({"Idempotency-Key": key} if key else {})
    return server.http.post(f"{path}/{to}", content=encode(columns, form), headers=headers)


def settled(server, path):
    result = server.http.get(f"{path}/estimate?wait=200").json()
    assert result["settled"]
    return result


def stored(server, path):
    """How many events the stream holds, settled or not."""
    result = server.http.get(f"{path}/estimate?wait=0").json()
    return result["n"] + result["pending"]


async def receipts_of(store, ref):
    return {key: digest async for page in store.receipts(ref) for key, digest in page.items()}


def by_library(spec, columns):
    estimator = Estimator(**spec)
    estimator.update(columns)
    return estimator.estimate().to_dict()


def assert_same(result, expected):
    assert (result["n"], result["pending"]) == (expected["n"], expected["pending"])
    for ours, theirs in zip(result["effects"], expected["effects"], strict=True):
        assert abs(ours["estimate"] - theirs["estimate"]) < 0.01 * theirs["std_error"]
        assert abs(ours["std_error"] - theirs["std_error"]) < 0.01 * theirs["std_error"]


async def until_available(action):
    async with asyncio.timeout(60):
        while True:
            with suppress(StoreUnavailable):
                return await action()
            await asyncio.sleep(0.05)
