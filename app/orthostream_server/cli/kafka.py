"""Reading a Kafka topic into a source. The source keeps the offsets, in the same commits as the events."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from orthostream.client import Client, Refusal
from orthostream.errors import InputError
from orthostream.sources import lines
from orthostream.spec import nearest

_MESSAGES, _BODY_BYTES = 5_000, 8 * 2**20  # in one request
_POLL_SECONDS = 0.1
_METADATA_SECONDS = 30  # between looks for new partitions
_SHOWN_BYTES = 1_000


class TopicReader:
    """Any number may read one topic into one source: an offset that is in already is refused, and passed over."""

    def __init__(
        self, client: Client, source: str, topic: str, options: Mapping[str, str], say: Callable[[str], None]
    ) -> None:
        try:
            import confluent_kafka as kafka
        except ImportError:
            raise InputError("consume needs confluent-kafka; run pip install 'orthostream[kafka]'") from None
        self.sent = 0
        self._kafka, self._client, self._source, self._topic, self._say = kafka, client, source, topic, say
        self._offsets: dict[int, int] = {}  # by partition, the next that the source expects
        self._unread: set[int] = set()
        self._assigned = -float(_METADATA_SECONDS)
        # The group is never joined, and no offset is committed to it.
        fixed = {"enable.auto.commit": False, "auto.offset.reset": "earliest", "enable.partition.eof": True}
        try:
            self._consumer = kafka.Consumer({"group.id": "orthostream", **options, **fixed})
        except kafka.KafkaException as error:
            raise InputError(f"Kafka: {error.args[0].str()}") from None

    def run(self, until_end: bool) -> None:
        try:
            self._assign(self._partitions())
            while self._unread or not until_end:
                if time.monotonic() > self._assigned + _METADATA_SECONDS:
                    self._look_for_partitions()
                self._send(self._consumer.consume(_MESSAGES, _POLL_SECONDS))
        finally:
            self._consumer.close()

    def _partitions(self) -> list[int]:
        try:
            topics = self._consumer.list_topics(timeout=10).topics
        except self._kafka.KafkaException as error:
            raise ConnectionError(f"cannot reach Kafka ({error.args[0].str()}); check --brokers") from None
        if self._topic not in topics:
            raise InputError(f"there is no topic {self._topic!r}; {nearest(self._topic, topics)}")
        return list(topics[self._topic].partitions)

    def _look_for_partitions(self) -> None:
        self._assigned = time.monotonic()
        try:
            if len(partitions := self._partitions()) > len(self._offsets):
                self._assign(partitions)
        except ConnectionError as error:
            self._say(str(error))

    def _input(self, partition: int) -> str:
        return f"kafka:{self._topic}:{partition}"

    def _assign(self, partitions: list[int]) -> None:
        positions = self._client.source_positions(self._source)
        self._offsets = {number: positions.get(self._input(number), (0, b""))[0] for number in partitions}
        self._unread, self._assigned = set(partitions), time.monotonic()
        self._consumer.assign(
            [self._kafka.TopicPartition(self._topic, *place) for place in self._offsets.items()]
        )

    def _send(self, messages: list[Any]) -> None:
        events, ends, size = [], dict[int, int](), 0
        for message in messages:
            number = message.partition()
            if error := message.error():
                if error.code() == self._kafka.KafkaError._PARTITION_EOF:
                    self._unread.discard(number)
                elif error.fatal():
                    raise ConnectionError(f"Kafka: {error.str()}")
                else:
                    self._say(f"Kafka: {error.str()}")
                continue
            if message.offset() < self._offsets[number]:
                raise InputError(
                    f"partition {number} has gone back to offset {message.offset()}, as when a topic is created "
                    "again; send its events to a topic with a new name"
                )
            ends[number] = message.offset() + 1
            if value := message.value():
                events.append(_lines(value))
                size += len(value)
            if size > _BODY_BYTES:
                if not self._post(events, ends):
                    return
                events, ends, size = [], {}, 0
        if ends:
            self._post(events, ends)

    def _post(self, events: list[bytes], ends: dict[int, int]) -> bool:
        spans = [(self._input(number), self._offsets[number], end) for number, end in ends.items()]
        try:
            self.sent += self._client.send_span(self._source, b"\n".join(events), spans)
        except Refusal as refusal:
            if refusal.status != 409:
                raise
            self._assign(list(self._offsets))
            return False
        self._offsets |= ends
        return True


def _lines(value: bytes) -> bytes:
    """A message that is not JSON becomes an event with no id, so that the source keeps and counts it."""
    try:
        text = lines.from_json(value)[0]
        if b'"batch"' in text:  # the server reads it again, and would refuse the whole request
            lines.from_json(text)
        return text
    except InputError:
        return msgspec.json.encode({"unreadable": value[:_SHOWN_BYTES].decode(errors="replace")})
