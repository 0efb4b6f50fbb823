"""Delivers each stream's alerts, in order and at least once, from an outbox kept in the store."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from orthostream.result import Result
from orthostream_server.alerts.destination import Destination, check_destinations
from orthostream_server.alerts.news import Announced, compose, review

FIRST_RETRY = 1.0  # seconds; doubles with each attempt
LONGEST_RETRY = 600.0
MAX_ATTEMPTS = 150  # about a day
MAX_REFUSALS = 6  # a message that the receiver calls malformed must not hold up the next for a day
MAX_WAITING = 100  # for one stream and destination

Load = Callable[[], Awaitable[bytes | None]]
Save = Callable[[bytes], Awaitable[bool]]  # False once the stream is deleted or another worker's

log = logging.getLogger(__name__)


class Delivery(msgspec.Struct, frozen=True):
    id: str
    body: str
    attempts: int = 0
    due: float = 0


class Ledger(msgspec.Struct, frozen=True):
    """Saved as one, so that a condition is never marked as announced without its alert being queued."""

    announced: list[Announced] = []
    outbox: dict[str, list[Delivery]] = {}  # by the destination's fingerprint


@dataclass
class _Held:
    name: str
    uid: str
    ledger: Ledger
    save: Save
    saving: asyncio.Lock = field(default_factory=asyncio.Lock)
    couriers: dict[str, asyncio.Task[None]] = field(default_factory=dict)


class Notifier:
    """One per worker."""

    def __init__(self, urls: list[str], secret: str) -> None:
        check_destinations(urls, secret)
        destinations = [Destination(position, url, secret) for position, url in enumerate(urls, 1)]
        self._destinations = {destination.fingerprint: destination for destination in destinations}
        self._held: dict[str, _Held] = {}

    async def observe(self, name: str, uid: str, result: Result, load: Load, save: Save) -> None:
        """Queue whatever is news in `result`, and resume deliveries. Waits for the store alone.

        `uid` tells a stream from an earlier one of the same name.
        """
        held = self._held.get(name)
        if held is None or held.uid != uid:
            self.release(name)
            held = self._held[name] = _Held(name, uid, _read_ledger(name, await load()), save)
        held.save = save
        async with held.saving:
            await self._commit(held, self._updated(held, result))
        if self._held.get(name) is not held:
            return
        for fingerprint, destination in self._destinations.items():
            courier = held.couriers.get(fingerprint)
            if held.ledger.outbox.get(fingerprint) and (courier is None or courier.done()):
                held.couriers[fingerprint] = asyncio.create_task(self._deliver_all(held, destination))

    def undelivered(self, name: str) -> int:
        held = self._held.get(name)
        return sum(map(len, held.ledger.outbox.values())) if held else 0

    def release(self, name: str) -> None:
        """Stop working on a stream. Whoever observes it next carries on from the store."""
        if held := self._held.pop(name, None):
            for courier in held.couriers.values():
                courier.cancel()

    async def aclose(self) -> None:
        couriers = [courier for held in self._held.values() for courier in held.couriers.values()]
        for name in list(self._held):
            self.release(name)
        await asyncio.gather(*couriers, return_exceptions=True)
        for destination in self._destinations.values():
            await destination.aclose()

    def _updated(self, held: _Held, result: Result) -> Ledger:
        now = time.time()
        announced, news = review(held.ledger.announced, result, now)
        fresh = [Delivery(alert.id, alert.body) for alert in compose(held.name, held.uid, result, news, now)]
        outbox = {}
        for fingerprint, destination in self._destinations.items():
            waiting = held.ledger.outbox.get(fingerprint, []) + ([] if destination.gone else fresh)
            while len(waiting) > MAX_WAITING:
                _log_dropped(held, destination, waiting.pop(1))  # the first may be on its way
            if waiting:
                outbox[fingerprint] = waiting
        return Ledger(announced, outbox)

    async def _commit(self, held: _Held, ledger: Ledger) -> bool:
        if ledger != held.ledger and not await held.save(msgspec.json.encode(ledger)):
            if self._held.get(held.name) is held:
                self.release(held.name)
            return False
        held.ledger = ledger
        return True

    async def _replace_first(self, held: _Held, destination: Destination, first: list[Delivery]) -> bool:
        async with held.saving:
            outbox = dict(held.ledger.outbox)
            if waiting := first + outbox.pop(destination.fingerprint)[1:]:
                outbox[destination.fingerprint] = waiting
            return await self._commit(held, Ledger(held.ledger.announced, outbox))

    async def _deliver_all(self, held: _Held, destination: Destination) -> None:
        sent = None
        while waiting := held.ledger.outbox.get(destination.fingerprint):
            try:
                if waiting[0].id != sent:  # a store that fails after a delivery must not cause another
                    sent = await self._attempt(held, destination, waiting[0])
                if waiting[0].id == sent:
                    await self._replace_first(held, destination, [])
            except Exception as error:
                log.warning("stream %r: alerts wait for the store (%s)", held.name, type(error).__name__)
                await asyncio.sleep(FIRST_RETRY)
            if self._held.get(held.name) is not held:
                return

    async def _attempt(self, held: _Held, destination: Destination, delivery: Delivery) -> str | None:
        """The delivery's id if it is finished with, whether it arrived or was given up."""
        await asyncio.sleep(min(delivery.due - time.time(), LONGEST_RETRY))
        if destination.gone:
            return delivery.id
        backoff = min(FIRST_RETRY * 2**delivery.attempts, LONGEST_RETRY)
        delivery = replace(delivery, attempts=delivery.attempts + 1)
        # Saving first also proves that this worker still holds the stream.
        if not await self._replace_first(held, destination, [delivery]):
            return None
        failure = await destination.send(delivery.id, delivery.body)
        if failure is None:
            return delivery.id
        if destination.gone:
            log.error("webhook %d answered 410, so this worker sends it nothing more", destination.position)
            return delivery.id
        log.warning("stream %r: webhook %d failed: %s", held.name, destination.position, failure.reason)
        if delivery.attempts >= (MAX_REFUSALS if failure.refused else MAX_ATTEMPTS):
            _log_dropped(held, destination, delivery)
            return delivery.id
        due = time.time() + min(max(backoff, failure.retry_after), LONGEST_RETRY)
        await self._replace_first(held, destination, [replace(delivery, due=due)])
        return None


def _read_ledger(name: str, saved: bytes | None) -> Ledger:
    try:
        return msgspec.json.decode(saved or b"{}", type=Ledger)
    except msgspec.DecodeError:
        log.error("stream %r: the record of its alerts is damaged; starting a new one", name)
        return Ledger()


def _log_dropped(held: _Held, destination: Destination, delivery: Delivery) -> None:
    log.error("stream %r: gave up on alert %s to webhook %d", held.name, delivery.id, destination.position)
