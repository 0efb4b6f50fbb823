"""What the entries of a source's log mean. Its events pass through; everything else folds into one state."""

import hashlib
from math import inf

import msgspec
from msgspec.structs import replace

from orthostream.errors import FormatError
from orthostream_server.store.base import BARRIER_BYTES, Cursor, Entry
from orthostream_server.streams.positions import Position, Span, advanced

SOURCE_FORMAT = 3


def batch_of(key: bytes) -> str:
    """What the archive knows a request by."""
    return hashlib.sha256(key).hexdigest()[:32]


class Posted(msgspec.Struct, tag="posted"):
    """One request's events, as compressed JSON Lines. They count only if the spans start in the right place."""

    batch: str
    count: int
    size: int  # of the lines before compression
    lines: bytes
    spans: list[Span] = []


class Configured(msgspec.Struct, tag="configured"):
    """A new spec. It applies only to the version that it was made from."""

    version: int
    spec: msgspec.Raw


class Attached(msgspec.Struct, tag="attached"):
    """A stream of this name is about to be created."""

    stream: str


class Detached(msgspec.Struct, tag="detached"):
    stream: str
    attached: float


class Removal(msgspec.Struct, tag="removal"):
    """Of the events up to `position`: a user's, by the hash of an id, or a request's."""

    user: float | None = None
    batch: str | None = None
    position: int = 0
    barrier: bytes = bytes(BARRIER_BYTES)


class ArchiveFile(msgspec.Struct, frozen=True):
    name: str
    events: int
    size: int
    first: float  # its events' times of arrival
    last: float
    # Its events' own days, by this field. A search for other days need not open it.
    time: str | None = None
    first_day: int = 0
    last_day: int = 0


class Archived(msgspec.Struct, tag="archived"):
    """The archive holds the log up to `through`, less the removals up to `removed`.

    It applies only to the edition that it was made from: one that timed out may yet arrive beside its retry.
    """

    edition: int
    through: Cursor
    removed: int
    added: list[ArchiveFile]
    dropped: list[str]
    expired: list[str]
    erased: dict[float, float] = {}
    expired_until: float = -inf


SourceRecord = Posted | Configured | Attached | Detached | Removal | Archived
_decode_entry = msgspec.msgpack.Decoder(tuple[float, list[SourceRecord]]).decode


class SourceState(msgspec.Struct, frozen=True):
    """Never changed in place, so a reader can keep the state of any place in the log."""

    spec: msgspec.Raw  # as MessagePack
    archived: Cursor
    version: int = 0
    streams: dict[str, float] = {}  # when each was attached
    positions: dict[str, Position] = {}
    edition: int = 0  # of the archive
    files: list[ArchiveFile] = []
    expired: list[str] = []  # the experiments that have lost an exposure to the retention
    removals: list[Removal] = []  # that the archive still awaits
    removed: int = 0  # the position of the latest, done or not
    retractions: int = 0
    # What has left the archive, which a file must not bring back. Times are the events' own.
    erased: dict[
        float, float
    ] = {}  # by the hash of each of an erased user's ids, the time of their last event
    expired_until: float = -inf
    expired_events: int = 0

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode((SOURCE_FORMAT, self))

    @classmethod
    def from_bytes(cls, data: bytes) -> "SourceState":
        try:
            version, state = msgspec.msgpack.decode(data, type=tuple[int, msgspec.Raw])
            if version > SOURCE_FORMAT:
                raise FormatError(f"the source has format {version}; upgrade Orthostream")
            return msgspec.msgpack.decode(state, type=cls)
        except msgspec.DecodeError as error:
            raise FormatError("the source's saved data is damaged; restore it from a backup") from error

    def after(self, entry: Entry) -> tuple["SourceState", float, list[Posted]]:
        """The next state, the entry's time, and its events that count."""
        state, posts = self, []
        time, records = _decode_entry(entry.data)
        for record in records:
            if not isinstance(record, Posted):
                state = state._with(record, entry.end.position, time)
            elif not record.spans:
                posts.append(record)
            elif (moved := advanced(state.positions, record.spans)) is not None:
                state = replace(state, positions=moved)
                posts.append(record)
        return state, time, posts

    def _with(self, record: SourceRecord, position: int, time: float) -> "SourceState":
        match record:
            case Configured(version, spec) if version == self.version:
                return replace(self, spec=spec.copy(), version=version + 1)
            case Attached(stream):
                return replace(self, streams=self.streams | {stream: time})
            case Detached(stream, attached) if self.streams.get(stream) == attached:
                return replace(
                    self, streams={name: at for name, at in self.streams.items() if name != stream}
                )
            case Removal():
                return replace(
                    self,
                    retractions=self.retractions + (record.batch is not None),
                    removals=[*self.removals, replace(record, position=position, barrier=b"")],
                    removed=position,
                )
            case Archived(edition, through, removed, added, dropped, expired, erased, until) if (
                edition == self.edition
            ):
                gone = set(dropped)
                files = [*(file for file in self.files if file.name not in gone), *added]
                lost = sum(file.events for file in self.files if file.name in gone) * (until > -inf)
                return replace(
                    self,
                    erased=self.erased
                    | {key: max(at, self.erased.get(key, at)) for key, at in erased.items()},
                    expired_until=max(until, self.expired_until),
                    expired_events=self.expired_events + lost,
                    edition=edition + 1,
                    archived=through,
                    files=sorted(files, key=lambda file: file.name),
                    expired=sorted({*self.expired, *expired}),
                    removals=[removal for removal in self.removals if removal.position > removed],
                )
        return self
