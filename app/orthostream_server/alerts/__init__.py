"""Signed webhooks for verdicts, crossed guardrails and problems, sent by the worker that holds the stream."""

from orthostream_server.alerts.destination import check_destinations
from orthostream_server.alerts.notifier import Notifier

__all__ = ["Notifier", "check_destinations"]
