"""What the service refuses, beyond the library's input errors. Each message says what to do."""


class ServiceError(Exception):
    status = 500


class Unauthorized(ServiceError):
    status = 401


class Forbidden(ServiceError):
    status = 403


class NoSuchStream(ServiceError):
    status = 404

    def __init__(self, name: str) -> None:
        super().__init__(f"there is no stream {name[:200]!r}; create it with PUT /v1/streams/NAME and a spec")


class NoSuchSource(ServiceError):
    status = 404

    def __init__(self, name: str) -> None:
        super().__init__(f"there is no source {name[:200]!r}; create it with PUT /v1/sources/NAME and a spec")


class NoSuchBatch(ServiceError):
    status = 404


class Conflict(ServiceError):
    status = 409


class UnsupportedMedia(ServiceError):
    status = 415


class Overloaded(ServiceError):
    status = 429


class BrokenStream(ServiceError):
    """One stream's stored state cannot be used. Other streams are not affected."""


class StoreUnavailable(ServiceError):
    """The store is down, full or too slow. A write that fails this way is either whole or absent."""

    status = 503


class LeaseLost(ServiceError):
    """Another worker has taken the stream over."""
