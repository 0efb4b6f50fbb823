"""How events were assigned to arms: the split over time, and whatever it was that was randomised."""

import math
from dataclasses import dataclass, field

import numpy as np

from orthostream.data.layout import Layout
from orthostream.data.observations import PROBABILITY, VERSION
from orthostream.experiment.balance import BalanceColumns, BalanceTest
from orthostream.experiment.sample_ratio import PropensityTest, SampleRatioTest
from orthostream.numerics.arrays import Array, kernel, with_room
from orthostream.numerics.keys import KeyIndex
from orthostream.storage import stored

_MIXED_SHARE = 0.02  # with more repeat rows than this in another arm, rows were randomised and not clusters
_MISLEADING_SHARE = 0.005
_MOST_TESTED_LABELS = 100
_PERIODS = 60.0, 3_600.0, 86_400.0  # the split is compared between minutes, hours and days
_CLOCK_LAG = 3_600.0


@kernel()
def _follow_clusters(clusters: Array, stamps: Array, first: Array, repeats: Array) -> Array:
    """Mark each cluster's first row. While clusters are what is randomised, later rows take its stamp.

    A stamp is an arm, its probability and the allocation's version.
    """
    is_first = np.zeros(len(stamps), np.bool_)
    for row, cluster in enumerate(clusters):
        if first[cluster, 1] == 0:
            for part in range(3):
                first[cluster, part] = stamps[row, part]
            is_first[row] = True
            continue
        same = first[cluster, 0] == stamps[row, 0]
        repeats[0] += 1
        repeats[1] += not same
        if same and repeats[1] <= _MIXED_SHARE * repeats[0]:
            stamps[row, 1], stamps[row, 2] = first[cluster, 1], first[cluster, 2]
    return is_first


def balance_features(layout: Layout) -> BalanceColumns | None:
    """What the arms must not differ on. Without randomisation that is only the time, if nothing is adjusted for."""
    spec = layout.spec
    if layout.arm is None or (spec.propensity and layout.arms > 2):
        return None  # one arm's chance does not give the others'
    covariates = range(layout.covariates.stop)
    if not spec.randomised and (covariates or spec.cluster):
        return None
    numbers = [at for at in covariates if layout.columns[at].kind == "number"]
    labels = [*range(layout.segments.start, layout.segments.stop)]
    labels += [at for at in covariates if layout.columns[at].kind != "number"][:_MOST_TESTED_LABELS]
    numbers += [] if layout.propensity is None else [layout.propensity]
    periods = [0.0] * len(labels)
    if layout.time is not None:
        labels, periods = [*labels, *[layout.time] * len(_PERIODS)], [*periods, *_PERIODS]
    if not numbers and not labels:
        return None
    return BalanceColumns(np.array(numbers, np.int64), np.array(labels, np.int64), np.array(periods, float))


@stored("assignment")
@dataclass
class Assignment:
    # Versions × arms; even shares where none were given. Besides the declared splits it has those that rows
    # are left with when an arm stops after they were assigned, with 0 for that arm.
    allocations: Array
    tests: list[SampleRatioTest | PropensityTest]  # if randomised: of rows, and of any clusters
    starts: Array = field(
        default_factory=lambda: np.array([-np.inf])
    )  # of the splits, in order of event time
    versions: Array = field(default_factory=lambda: np.zeros(1, np.int64))  # of those splits
    balance: BalanceTest = field(default_factory=BalanceTest)
    clusters: KeyIndex = field(default_factory=KeyIndex)
    first_of_cluster: Array = field(default_factory=lambda: np.zeros((0, 3)))
    repeats: Array = field(
        default_factory=lambda: np.zeros(2)
    )  # clusters' later rows: all, and in another arm

    @classmethod
    def start(cls, layout: Layout) -> "Assignment":
        spec = layout.spec
        shares = spec.shares(spec.allocation) if spec.allocation else [1 / layout.arms] * layout.arms
        kind = PropensityTest if spec.propensity else SampleRatioTest
        count = spec.randomised * (2 if spec.cluster else 1)
        return cls(np.array([shares]), [kind.start(layout.arms) for _ in range(count)])

    @property
    def by_cluster(self) -> bool:
        return len(self.tests) == 2 and bool(self.repeats[1] <= _MIXED_SHARE * self.repeats[0])

    @property
    def test(self) -> SampleRatioTest | PropensityTest:
        return self.tests[self.by_cluster]

    @property
    def has_changed(self) -> bool:
        """Whether an event's split depends on its time."""
        return len(self.versions) > 1 and bool(np.ptp(self.versions))

    def in_force(self, now: float | None) -> int:
        """Which split holds now. One that starts within the hour does, since the stream's time lags."""
        return int(np.searchsorted(self.starts, -math.inf if now is None else now + _CLOCK_LAG, "right")) - 1

    def shares(self, now: float | None) -> Array:
        return self.allocations[self.versions[self.in_force(now)]]

    def shares_at(self, time: float) -> Array:
        return self.allocations[self.versions[np.searchsorted(self.starts, time, "right") - 1]]

    def copy_of_schedule(self) -> "Assignment":
        return Assignment(self.allocations, [], self.starts, self.versions)

    def change(self, shares: Array, at: float) -> None:
        """The split from `at` until the next that was declared, in place of any from the same moment."""
        others, version = self.starts != at, self._version_of(shares)
        place = np.count_nonzero(self.starts < at)
        self.starts = np.insert(self.starts[others], place, at)
        self.versions = np.insert(self.versions[others], place, version)

    def stamp(self, layout: Layout, values: Array) -> None:
        """Fix each event's probability, which is 0 in a stopped arm, and the allocation's version."""
        values[:, VERSION] = self.versions[0] if len(self.starts) == 1 else self._versions_at(layout, values)
        values[:, PROBABILITY] = 1
        if not self.tests:
            return
        assigned = np.flatnonzero(~np.isnan(values[:, layout.arm]))
        arm, version = (
            values[assigned, layout.arm].astype(np.int64),
            values[assigned, VERSION].astype(np.int64),
        )
        share = self.allocations[version, arm]
        if layout.propensity is not None:
            share = values[assigned, layout.propensity] * (share > 0)
        values[assigned, PROBABILITY] = share
        if layout.cluster is not None:
            running, stamps = assigned[share > 0], np.column_stack([arm, share, version])[share > 0]
            positions = self.clusters.add(values[running, layout.cluster])
            self.first_of_cluster = with_room(self.first_of_cluster, self.clusters.size)
            first = _follow_clusters(positions, stamps, self.first_of_cluster, self.repeats)
            self._test(layout, self.tests[1], values[running[first]], balance=True)
            values[running, VERSION] = self._stopped_since(stamps[:, 2].astype(np.int64), version[share > 0])
            if layout.propensity is None:
                values[running, PROBABILITY] = stamps[:, 1]

    def count(self, layout: Layout, values: Array) -> None:
        """Enter rows, or units' first exposures, in the tests of the split, with or without an outcome."""
        if layout.arm is not None:
            test = self.tests[0] if self.tests else None
            self._test(layout, test, _assigned(layout, values), balance=layout.cluster is None)

    def merge(self, other: "Assignment") -> None:
        """Add the tests of other rows and clusters of a finished table."""
        for own, theirs in zip(self.tests, other.tests, strict=True):
            own.merge(theirs)  # type: ignore[arg-type]
        self.balance.merge(other.balance)
        self.repeats += other.repeats

    def restamp(self, layout: Layout, values: Array, earlier: "Assignment") -> None:
        """Stamp exposures again, for a split that was declared after they came under the `earlier` schedule."""
        test, counted = self.tests[0], _assigned(layout, values.copy())
        self.stamp(layout, values)
        if isinstance(test, SampleRatioTest):
            test.add(counted[:, layout.arm].astype(np.int64), earlier._versions_at(layout, counted), sign=-1)
            # The balance test's sums cannot be taken apart, so it starts again if these would mislead it.
            starts_again = len(values) > _MISLEADING_SHARE * test.counts.sum()
            self.balance = BalanceTest() if starts_again else self.balance
            self._test(layout, test, _assigned(layout, values), balance=starts_again)

    def uncount(self, layout: Layout, exposures: Array, others: Array) -> None:
        """Take exposures out of the tests of a declared split. The balance test starts again from the `others`."""
        if len(exposures) and len(self.tests) == 1 and isinstance(test := self.tests[0], SampleRatioTest):
            test.add(exposures[:, layout.arm].astype(np.int64), self._versions_at(layout, exposures), sign=-1)
            self.balance = BalanceTest()
            self._test(layout, None, others, balance=True)

    def cut_short(self, layout: Layout, values: Array, ends: Array) -> None:
        """Take rows out of the comparisons that stopped before their windows, which last `ends`, were over."""
        if self.allocations.all():
            return
        for place in np.flatnonzero(~self.allocations[self.versions].all(axis=1) & np.isfinite(self.starts)):
            start, stop = np.append(self.starts, np.inf)[place : place + 2]
            cut = np.flatnonzero((values[:, layout.time] + ends > start) & (values[:, layout.time] < stop))
            versions = values[cut, VERSION].astype(np.int64)
            values[cut, VERSION] = self._stopped_since(versions, np.full(len(cut), self.versions[place]))

    def chances(self, layout: Layout, values: Array) -> Array:
        """Rows × arms: the chances that each had when it was assigned."""
        if layout.propensity is None:
            return self.allocations.take(self._versions_at(layout, values), axis=0)
        own = values[:, layout.propensity, None]
        return np.where(
            values[:, layout.arm, None] == np.arange(layout.arms), own, (1 - own) / (layout.arms - 1)
        )

    def _versions_at(self, layout: Layout, values: Array) -> Array:
        if len(self.starts) == 1:
            return np.full(len(values), self.versions[0])
        return self.versions[np.searchsorted(self.starts, values[:, layout.time], "right") - 1]

    def _version_of(self, shares: Array) -> int:
        same = np.flatnonzero((self.allocations == shares).all(axis=1))
        if not len(same):
            self.allocations = np.vstack([self.allocations, shares])
        return int(same[-1]) if len(same) else len(self.allocations) - 1

    def _stopped_since(self, assigned: Array, later: Array) -> Array:
        """The versions with the shares of `assigned`, but 0 for the arms that `later` gives none."""
        if self.allocations.all():
            return assigned
        count = len(self.allocations)
        pairs, places = np.unique(assigned * count + later, return_inverse=True)
        versions = [
            self._version_of(self.allocations[pair // count] * (self.allocations[pair % count] > 0))
            for pair in pairs.tolist()
        ]
        return np.array(versions, np.int64)[places]

    def _test(
        self, layout: Layout, test: SampleRatioTest | PropensityTest | None, values: Array, balance: bool
    ) -> None:
        features = balance_features(layout) if balance else None
        if not len(values) or not (test or features):
            return
        arm, version = values[:, layout.arm].astype(np.int64), self._versions_at(layout, values)
        if isinstance(test, SampleRatioTest):
            test.add(arm, version)
        elif test:
            test.add(arm, values[:, PROBABILITY], self.allocations[version] > 0)
        if features:
            chances = self.chances(layout, values)
            if layout.propensity is not None:  # tested as the last arm's chance, which shows a miscalibration
                values = values.copy()
                values[:, layout.propensity] = chances[:, -1]
            self.balance.add(features, values, arm, chances)


def _assigned(layout: Layout, values: Array) -> Array:
    counted = ~np.isnan(values[:, layout.arm]) & (values[:, PROBABILITY] > 0)
    return values if counted.all() else values[counted]
