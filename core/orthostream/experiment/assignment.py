"""How events were assigned to arms: the allocation over time, and whatever it was that was randomised."""

from dataclasses import dataclass, field

import numpy as np

from orthostream.data.layout import Layout
from orthostream.data.observations import LATER, PROBABILITY, VERSION
from orthostream.experiment.sample_ratio import PropensityTest, SampleRatioTest
from orthostream.numerics.arrays import Array, kernel, with_room
from orthostream.numerics.keys import KeyIndex
from orthostream.storage import stored

_MIXED_SHARE = 0.02  # with more repeat rows than this in another arm, rows were randomised and not clusters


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
            stamps[row, 1] = first[cluster, 1]
            stamps[row, 2] += LATER * (stamps[row, 2] - first[cluster, 2])
    return is_first


@stored("assignment")
@dataclass
class Assignment:
    allocations: Array  # versions × arms; even shares where none was given
    tests: list[SampleRatioTest | PropensityTest]  # if randomised: of rows, and of any clusters
    clusters: KeyIndex = field(default_factory=KeyIndex)
    first_of_cluster: Array = field(default_factory=lambda: np.zeros((0, 3)))
    repeats: Array = field(
        default_factory=lambda: np.zeros(2)
    )  # clusters' later rows: all, and in another arm

    @classmethod
    def start(cls, layout: Layout) -> "Assignment":
        spec = layout.spec
        shares = np.array(
            spec.shares(spec.allocation) if spec.allocation else [1 / layout.arms] * layout.arms
        )
        count = spec.randomised * (2 if spec.cluster else 1)
        tests: list[SampleRatioTest | PropensityTest] = [
            PropensityTest.start(layout.arms) if spec.propensity else SampleRatioTest.start(shares)
            for _ in range(count)
        ]
        return cls(shares[None], tests)

    @property
    def by_cluster(self) -> bool:
        return len(self.tests) == 2 and bool(self.repeats[1] <= _MIXED_SHARE * self.repeats[0])

    @property
    def test(self) -> SampleRatioTest | PropensityTest:
        return self.tests[self.by_cluster]

    def change(self, shares: Array) -> None:
        if np.array_equal(shares, self.allocations[-1]):
            return
        self.allocations = np.vstack([self.allocations, shares])
        for test in self.tests:
            if isinstance(test, SampleRatioTest):
                test.change(shares)

    def stamp(self, layout: Layout, values: Array) -> None:
        """Fix each event's probability, which is 0 in a stopped arm, and the allocation's version."""
        values[:, VERSION] = len(self.allocations) - 1
        values[:, PROBABILITY] = 1
        if not self.tests:
            return
        assigned = np.flatnonzero(~np.isnan(values[:, layout.arm]))
        arm = values[assigned, layout.arm].astype(np.int64)
        share = self.allocations[-1][arm]
        if layout.propensity is not None:
            share = values[assigned, layout.propensity] * (share > 0)
        values[assigned, PROBABILITY] = share
        if layout.cluster is not None:
            running, arm, share = assigned[share > 0], arm[share > 0], share[share > 0]
            positions = self.clusters.add(values[running, layout.cluster])
            self.first_of_cluster = with_room(self.first_of_cluster, self.clusters.size)
            stamps = np.column_stack([arm, share, values[running, VERSION]])
            first = _follow_clusters(positions, stamps, self.first_of_cluster, self.repeats)
            self._test(self.tests[1], arm[first], share[first])
            values[running, VERSION] = stamps[:, 2]
            if layout.propensity is None:
                values[running, PROBABILITY] = stamps[:, 1]

    def count(self, layout: Layout, values: Array) -> None:
        """Enter rows, or units' first exposures, in the sample-ratio test, with or without an outcome."""
        if self.tests:
            arm, probability = values[:, layout.arm], values[:, PROBABILITY]
            counted = ~np.isnan(arm) & (probability > 0)
            self._test(self.tests[0], arm[counted].astype(np.int64), probability[counted])

    def _test(self, test: SampleRatioTest | PropensityTest, arm: Array, probability: Array) -> None:
        if isinstance(test, SampleRatioTest):
            test.add(arm)
        else:
            test.add(arm, probability, self.allocations[-1] > 0)
