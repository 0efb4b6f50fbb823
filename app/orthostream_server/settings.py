"""What an operator can set. Each field is also an ORTHOSTREAM_* environment variable."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from orthostream_server.memory import memory_bytes

MIB = 2**20
_PORT = 8000


def _split(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _unless_a_link(value: Any) -> Any:
    """Beside a Service named orthostream, Kubernetes sets ORTHOSTREAM_PORT to that Service's address."""
    return _PORT if str(value).startswith("tcp://") else value


def memory_shares(memory: int) -> dict[str, int]:
    """The defaults that depend on how much memory there is."""
    return {
        # A body is copied about a dozen times on its way through the API, the store and the worker.
        "max_body_bytes": min(256 * MIB, memory // 32),
        "max_pending_bytes": min(512 * MIB, memory // 16),
        # In 2 GB, the API, the worker and its process for costly refits take nearly half before any stream.
        "max_stream_bytes": memory // 3,
        "cache_bytes": min(2048 * MIB, memory // 4),
    }


def _share(name: str) -> Callable[[], int]:
    return lambda: memory_shares(memory_bytes())[name]


Words = Annotated[list[str], NoDecode, BeforeValidator(_split)]


class Settings(BaseSettings):
    """Lists are separated by commas. Fields that can hold a secret stay out of `repr` and of errors."""

    model_config = SettingsConfigDict(
        env_prefix="ORTHOSTREAM_", env_ignore_empty=True, hide_input_in_errors=True
    )

    host: str = "127.0.0.1"
    port: Annotated[int, BeforeValidator(_unless_a_link)] = Field(_PORT, ge=0, le=65535)
    # Longer than a load balancer's, which would otherwise meet closed sockets.
    keep_alive_seconds: int = Field(75, ge=1)
    no_worker: bool = False
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["auto", "json", "text"] = "auto"

    data_dir: Path = Path("orthostream-data")
    archive_url: str | None = Field(None, repr=False)
    redis_url: str | None = Field(None, repr=False)
    redis_wait_replicas: int = Field(0, ge=0)
    redis_accept_loss: bool = False
    store_timeout: float = Field(4, gt=0)

    api_key: str | None = Field(None, repr=False)
    admin_keys: Words = Field([], repr=False)
    ingest_keys: Words = Field([], repr=False)
    read_keys: Words = Field([], repr=False)
    source_keys: Words = Field([], repr=False)
    stream_keys: Words = Field([], repr=False)

    webhook_urls: Words = Field([], repr=False)
    webhook_secret: str | None = Field(None, repr=False)

    max_body_bytes: int = Field(default_factory=_share("max_body_bytes"), ge=1024, le=480 * MIB)
    max_import_bytes: int = Field(2048 * MIB, ge=1024)
    max_streams: int = Field(10_000, ge=1)
    max_stream_bytes: int = Field(default_factory=_share("max_stream_bytes"), ge=MIB)
    max_pending: int = Field(1_000_000, ge=1)
    max_pending_bytes: int = Field(default_factory=_share("max_pending_bytes"), ge=1024)
    max_log_bytes: int = Field(2048 * MIB, ge=1024)
    idempotency_seconds: float = Field(86_400, gt=0)

    cache_bytes: int = Field(default_factory=_share("cache_bytes"), ge=0)
    refit_threads: int = Field(2, ge=1)
    lease_seconds: float = Field(4, gt=0)
    compact_seconds: float = Field(10, gt=0)
