"""Real processes for tests and benchmarks: Redis, `orthostream serve` and `orthostream worker`.

Each starts on entering a `with` block and is stopped on leaving it. `start` after `kill` resumes on the same
port and files.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

START_SECONDS = 240  # a cold numba cache on a busy machine
PATIENT = {"store_timeout": 60}  # so that a busy test machine is not taken for a store that is down
_claims = []


def free_port():
    """A port that stays ours between restarts: while it is bound here, the system offers it to nobody."""
    claim = socket.socket()
    claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    claim.bind(("127.0.0.1", 0))
    port = claim.getsockname()[1]
    if sys.platform == "linux":  # elsewhere a second bind would fail
        _claims.append(claim)
    else:
        claim.close()
    return port


def eventually(condition, seconds=60, pause=0.05):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still not true after {seconds} s")
        time.sleep(pause)
    return value


class Process:
    def __init__(self, command, log_path, environment=None):
        self.command, self.log_path = [str(part) for part in command], Path(log_path)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("ORTHOSTREAM_")}
        self.environment = inherited | (environment or {})
        self.process = None
        self._log_start = 0

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *_):
        self.stop()

    @property
    def pid(self):
        return self.process.pid

    @property
    def log(self):
        """What it has written since it last started."""
        return self.log_path.read_bytes()[self._log_start :].decode(errors="replace")

    def start(self, wait=True):
        self.log_path.parent.mkdir(parents=True, exist_ok=True)
        with self.log_path.open("ab") as log:
            self._log_start = log.tell()
            self.process = self.launch(log)
        return self.await_ready() if wait else self

    def launch(self, log):
        return subprocess.Popen(self.command, stdout=log, stderr=log, env=self.environment)

    def await_ready(self):
        eventually(lambda: self.process.poll() is not None or self.ready(), START_SECONDS, 0.02)
        if self.process.poll() is not None:
            raise RuntimeError(f"{self.command[0]} exited with {self.process.returncode}:\n{self.log}")
        return self

    def ready(self):
        raise NotImplementedError

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def stop(self):
        """SIGTERM; returns the exit code."""
        self.process.terminate()
        self.resume()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        self.kill()
        return self.process.returncode


class RedisServer(Process):
    """Durable by default. `options` are redis.conf's, with underscores for hyphens."""

    def __init__(self, folder, program="redis-server", **options):
        self.port = free_port()
        self.folder = Path(folder) / f"redis-{self.port}"
        self.folder.mkdir(parents=True)
        password = options.get("requirepass")
        self.url = f"redis://{f':{password}@' if password else ''}127.0.0.1:{self.port}"
        self.client = redis.Redis("127.0.0.1", self.port, password=password, retry=Retry(NoBackoff(), 0))
        config = self.folder / "redis.conf"
        options = (
            {"bind": "127.0.0.1", "port": self.port, "dir": f'"{self.folder}"'} | self.defaults() | options
        )
        lines = [
            f"{name.replace('_', '-')} {value}\n"
            for name, values in options.items()
            for value in (values if isinstance(values, list) else [values])
        ]
        config.write_text("".join(lines))
        super().__init__([program, config], self.folder / "log")

    def defaults(self):
        as_in_compose = {"rdbcompression": "no"}
        durable = {"appendonly": "yes", "appendfsync": "always", "save": '""'}
        return durable | as_in_compose | {"repl_diskless_sync_delay": 0}

    def ready(self):
        with suppress(redis.RedisError):
            return self.client.ping()
        return False

    def stop(self):
        self.kill()  # nothing is left to save, and a primary would wait for its replicas
        self.client.close()


class Sentinel(RedisServer):
    def __init__(self, folder, primary, name, password, quorum=1):
        rules = [f"monitor {name} 127.0.0.1 {primary.port} {quorum}", f"auth-pass {name} {password}"]
        rules += [f"down-after-milliseconds {name} 1000", f"failover-timeout {name} 3000"]
        super().__init__(folder, requirepass=f"sentinel-{password}", sentinel=rules)
        self.command.append("--sentinel")

    def defaults(self):
        return {}


@contextmanager
def redis_cluster(folder, size=3, **options):
    """Its nodes, each a primary with an equal share of the slots."""
    with ExitStack() as stack:
        buses = [free_port() for _ in range(size)]
        nodes = [
            stack.enter_context(RedisServer(folder, cluster_enabled="yes", cluster_port=bus, **options))
            for bus in buses
        ]
        for index, node in enumerate(nodes):
            slots = (16384 * index // size, 16384 * (index + 1) // size - 1)
            node.client.execute_command("CLUSTER ADDSLOTSRANGE", *slots)
            node.client.execute_command("CLUSTER SET-CONFIG-EPOCH", index + 1)
        for node in nodes[1:]:
            node.client.execute_command("CLUSTER MEET", "127.0.0.1", nodes[0].port, buses[0])
        whole = {"cluster_state": "ok", "cluster_slots_assigned": "16384"}.items()
        eventually(lambda: all(whole <= node.client.cluster("INFO").items() for node in nodes))
        yield nodes


class _Orthostream(Process):
    """`settings` are the fields of `Settings`. Without `redis_url`, the store is SQLite under `folder`."""

    def __init__(self, command, folder, label, settings):
        settings = {"data_dir": Path(folder) / "data"} | settings
        environment = {
            f"ORTHOSTREAM_{name.upper()}": ",".join(value) if isinstance(value, list) else str(value)
            for name, value in settings.items()
            if value is not None
        }
        program = [sys.executable, "-m", "orthostream_server.cli", command]
        super().__init__(program, Path(folder) / f"{command}-{label}.log", environment)


class Server(_Orthostream):
    def __init__(self, folder, port=None, **settings):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._headers = {"Authorization": f"Bearer {settings['api_key']}"} if settings.get("api_key") else {}
        self.http = self.new_client()
        super().__init__("serve", folder, self.port, settings | {"port": self.port})

    def new_client(self):
        plain = {"trust_env": False, "verify": False}  # there is no TLS, and loading certificates is slow
        return httpx.Client(base_url=self.url, headers=self._headers, timeout=START_SECONDS, **plain)

    def __exit__(self, *_):
        self.stop()
        self.http.close()

    def ready(self):
        with suppress(httpx.TransportError):
            return self.http.get("/healthz").is_success
        return False

    @property
    def worker_pid(self):
        """The process id of the worker that it supervises, or None."""
        found = subprocess.run(["pgrep", "-P", str(self.pid)], capture_output=True, text=True).stdout.split()
        return int(found[0]) if found else None


class Worker(_Orthostream):
    def __init__(self, folder, **settings):
        super().__init__("worker", folder, os.urandom(4).hex(), settings)

    def ready(self):
        return "the worker is ready" in self.log
