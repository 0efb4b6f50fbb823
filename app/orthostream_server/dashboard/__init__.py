"""The dashboard: static files that run in the browser, and the same view as a self-contained report."""

from typing import Any


def __getattr__(name: str) -> Any:
    # `router` is imported on demand, so that writing a report does not import FastAPI.
    if name == "router":
        from orthostream_server.dashboard.routes import router

        return router
    raise AttributeError(name)
