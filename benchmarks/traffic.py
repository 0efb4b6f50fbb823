"""What the fault, cluster and soak runs share: a sender that retries, and readings of a process."""

import os
import random
import re
import time
import uuid
from collections import Counter
from pathlib import Path

import httpx

from benchmarks.measuring import MEDIA_TYPES, encode

PATIENCE_SECONDS = 300


class Sender:
    """Makes each request to any of the replicas, again and again until one answers."""

    def __init__(self, urls: list[str], timeout: float = 60, seed: int = 0) -> None:
        self.counts: Counter[str] = Counter()
        self._urls, self._random = urls, random.Random(seed)
        self._http = httpx.Client(timeout=timeout, trust_env=False)

    def request(self, method: str, path: str, **options) -> httpx.Response:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while time.monotonic() < deadline:
            try:
                url = f"{self._random.choice(self._urls)}/v1/streams{path}"
                response = self._http.request(method, url, **options)
                if response.is_success:
                    return response
                if response.status_code not in (429, 503):
                    raise RuntimeError(f"{method} {path}: {response.status_code} {response.text}")
            except httpx.TransportError:
                pass
            self.counts["retries"] += 1
            time.sleep(0.05)
        raise TimeoutError(f"{method} {path} was not answered within {PATIENCE_SECONDS} s")

    def post(self, stream: str, columns: dict, form: str = "arrow") -> None:
        headers = {"Content-Type": MEDIA_TYPES[form], "Idempotency-Key": uuid.uuid4().hex}
        response = self.request("POST", f"/{stream}/events", content=encode(columns, form), headers=headers)
        self.counts["events"] += response.json()["accepted"]
        self.counts["requests"] += 1
        self.counts["replayed"] += "Idempotent-Replayed" in response.headers

    def settled(self, stream: str) -> dict:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (result := self.request("GET", f"/{stream}/estimate?wait=1").json())["settled"]:
            if time.monotonic() > deadline:
                raise TimeoutError(f"{stream} did not settle within {PATIENCE_SECONDS} s")
        return result


def resident_megabytes(pid: int) -> float:
    return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
