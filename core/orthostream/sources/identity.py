"""Which ids are one user. An event that carries two joins them."""

import numpy as np

from orthostream.numerics.arrays import Array, kernel, with_room
from orthostream.numerics.keys import KeyIndex

NONE = -1
# An id's row of `links`. The root of a user's tree of ids also has their number, and the ends of the
# user's list of events. PARTNER is the id beside which this one first came, by event time.
PARENT, SIZE, NEWEST, OLDEST, PARTNER = range(5)
# An id's row of `moments`: the time of that event and, for a root, of the user's latest one in the list.
JOINED, LATEST = range(2)
# A row of the joins that `add` reports. The two roots are the same if only the join's time is news.
KEPT, ABSORBED, TIME, KEPT_LATEST, ABSORBED_LATEST = range(5)


@kernel()
def _root(links: Array, at: int) -> int:
    while links[at, PARENT] != at:
        at = links[at, PARENT]
    return at


@kernel()
def _roots(links: Array, ids: Array) -> Array:
    roots = np.empty(len(ids), np.int32)
    for row, at in enumerate(ids):
        roots[row] = _root(links, at)
    return roots


@kernel()
def _join(links: Array, moments: Array, previous: Array, pairs: Array, times: Array, joins: Array) -> int:
    count = 0
    for row, time in enumerate(times):
        first, other = pairs[row, 0], pairs[row, 1]
        kept, absorbed = _root(links, first), _root(links, other)
        if time < moments[other, JOINED]:
            links[other, PARTNER], moments[other, JOINED] = first, time
        elif kept == absorbed:
            continue
        if links[kept, SIZE] < links[absorbed, SIZE]:
            kept, absorbed = absorbed, kept
        joins[count, KEPT], joins[count, ABSORBED], joins[count, TIME] = kept, absorbed, time
        joins[count, KEPT_LATEST], joins[count, ABSORBED_LATEST] = (
            moments[kept, LATEST],
            moments[absorbed, LATEST],
        )
        count += 1
        if kept == absorbed:
            continue
        links[absorbed, PARENT] = kept
        links[kept, SIZE] += links[absorbed, SIZE]
        moments[kept, LATEST] = max(moments[kept, LATEST], moments[absorbed, LATEST])
        if links[absorbed, NEWEST] != NONE:
            if links[kept, NEWEST] == NONE:
                links[kept, NEWEST] = links[absorbed, NEWEST]
            else:
                previous[links[kept, OLDEST]] = links[absorbed, NEWEST]
            links[kept, OLDEST] = links[absorbed, OLDEST]
    return count


@kernel()
def _list(links: Array, moments: Array, previous: Array, first: int, ids: Array, times: Array) -> None:
    for row, at in enumerate(ids):
        root, event = _root(links, at), first + row
        previous[event] = links[root, NEWEST]
        if links[root, NEWEST] == NONE:
            links[root, OLDEST] = event
        links[root, NEWEST] = event
        moments[root, LATEST] = max(moments[root, LATEST], times[row])


@kernel()
def _listed(links: Array, previous: Array, roots: Array, before: int) -> Array:
    events = [np.int32(0)][:0]
    for root in roots:
        event = links[root, NEWEST]
        while event != NONE:
            if event < before:
                events.append(event)
            event = previous[event]
    return np.array(events)


class Identities:
    """A union-find forest over the ids, with a list of each user's events."""

    def __init__(self) -> None:
        self.index = KeyIndex()
        self._links = np.zeros((0, 5), np.int32)
        self._moments = np.zeros((0, 2))
        self._previous = np.zeros(0, np.int32)  # by event

    @property
    def nbytes(self) -> int:
        return self.index.nbytes + self._links.nbytes + self._moments.nbytes + self._previous.nbytes

    def add(self, keys: list[Array], times: Array) -> tuple[Array, Array]:
        """Each event's first id, or NONE; and the joins that they made. `keys` has a column for each field."""
        known = self.index.size
        firsts = np.full(len(times), NONE, np.int32)
        pairs, rows = [np.zeros((0, 2), np.int32)], [np.zeros(0, np.int64)]
        for column in keys:
            if len(present := np.flatnonzero(~np.isnan(column))):
                ids, earlier = self.index.add(column[present]).astype(np.int32), firsts[present]
                second = (earlier != NONE) & (earlier != ids)
                pairs.append(np.stack([earlier[second], ids[second]], axis=1))
                rows.append(present[second])
                firsts[present] = np.where(earlier == NONE, ids, earlier)
        size = self.index.size
        self._links, self._moments = with_room(self._links, size), with_room(self._moments, size)
        self._links[known:size], self._moments[known:size] = (0, 1, NONE, NONE, NONE), (np.inf, -np.inf)
        self._links[known:size, PARENT] = np.arange(known, size)
        joined = np.concatenate(pairs)
        joins = np.empty((len(joined), 5))
        count = _join(self._links, self._moments, self._previous, joined, times[np.concatenate(rows)], joins)
        return firsts, joins[:count]

    def list_events(self, first: int, ids: Array, times: Array) -> None:
        """Put events, numbered from `first`, on their users' lists."""
        self._previous = with_room(self._previous, first + len(ids))
        _list(self._links, self._moments, self._previous, first, ids, times)

    def events_of(self, roots: Array, before: int) -> Array:
        return _listed(self._links, self._previous, roots, before)

    def roots(self, ids: Array) -> Array:
        return _roots(self._links, ids)

    def known_as(self, ids: Array, times: Array) -> Array:
        """The id that each had been seen beside by its time, or else itself."""
        return np.where(self._moments[ids, JOINED] <= times, self._links[ids, PARTNER], ids)

    def of_user(self, keys: Array) -> Array:
        """The keys of every id of the users who have these."""
        found, roots = self.index.find(keys), self.roots(np.arange(self.index.size, dtype=np.int32))
        return self.index.keys[: self.index.size][np.isin(roots, roots[found[found != NONE]])]

    def most_ids(self, joins: Array) -> int:
        return int(self._links[joins[:, KEPT].astype(np.int64), SIZE].max(initial=0))
