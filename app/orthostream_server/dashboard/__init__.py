"""The dashboard: static files that run in the browser, and the same view as a self-contained report."""
