"""Durable storage: SQLite by default, or Redis."""

from orthostream_server.settings import Settings
from orthostream_server.store.base import Store


def make_store(settings: Settings) -> Store:
    """The store that the settings name, not yet opened."""
    if settings.redis_url:
        from orthostream_server.store.redis.store import RedisStore

        return RedisStore(settings)
    from orthostream_server.store.sqlite.store import SqliteStore

    return SqliteStore(settings)
