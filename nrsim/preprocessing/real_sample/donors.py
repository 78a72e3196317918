"""Predictive mean matching (Little 1988): draw each recipient's values from a similar donor."""

from typing import NamedTuple, Self

import numpy as np
from numpy.random import Generator
lazy from scipy.spatial import KDTree

from nrsim.base.arrays import FloatArray, IntArray

# A pool has a tenth of the donors, within these limits.
MIN_POOL_SIZE = 5
MAX_POOL_SIZE = 50
# The standard deviation of the noise added to scores. It breaks ties, and keeps predictions that
# were shrunk to nearly a constant from sorting the donors all the same.
SCORE_NOISE = 0.07
# The bandwidth of the normal kernel that gives little weight to distant members of a pool.
KERNEL_BANDWIDTH = 0.3
# Scores are reduced to this many principal components, since a k-d tree is slow with more.
MAX_SCORE_DIMENSIONS = 5


class DonorPools(NamedTuple):
    """Each recipient's nearest donors, with their selection probabilities.

    Attributes:
        donors: Donor indices, shape (recipients, pool size).
        cumulative_probabilities: The same shape. Each row ascends to 1.
    """

    donors: IntArray
    cumulative_probabilities: FloatArray

    @classmethod
    def from_scores(
        cls,
        donor_scores: FloatArray,
        recipient_scores: FloatArray,
        donor_weights: FloatArray,
        sort_keys: FloatArray,
        rng: Generator,
    ) -> Self:
        """Match on predicted values, in units of their residual standard deviations.

        Args:
            donor_scores: Shape (donors, variables).
            recipient_scores: Shape (recipients, variables).
            donor_weights: Shape (donors,). Selection is proportional to these, and to the kernel.
            sort_keys: Shape (donors,). Each pool is sorted by these.
            rng: The source of the noise.
        """
        if donor_scores.shape[1] > MAX_SCORE_DIMENSIONS:
            axes = np.linalg.eigh(np.cov(donor_scores.T))[1][:, -MAX_SCORE_DIMENSIONS:]
            donor_scores, recipient_scores = donor_scores @ axes, recipient_scores @ axes
        # Rounding hides most differences between CPUs, which would change a run's fingerprint.
        donor_points, recipient_points = (
            rng.normal(scores.round(4), SCORE_NOISE) for scores in (donor_scores, recipient_scores)
        )
        donor_count = len(donor_scores)
        pool_size = min(max(donor_count // 10, MIN_POOL_SIZE), MAX_POOL_SIZE, donor_count)
        distances, donors = KDTree(donor_points).query(recipient_points, range(1, pool_size + 1))
        excess_squares = (distances**2 - distances[:, :1] ** 2) / KERNEL_BANDWIDTH**2
        weights = donor_weights[donors] * np.exp(-excess_squares / 2)
        order = np.argsort(sort_keys[donors], axis=1, kind="stable")
        cumulative = np.take_along_axis(weights, order, axis=1).cumsum(axis=1)
        return cls(np.take_along_axis(donors, order, axis=1), cumulative / cumulative[:, -1:])

    def select_donors(self, recipients: IntArray, quantiles: FloatArray) -> IntArray:
        """Return the donor at each of `quantiles` in the pool of each of `recipients`."""
        offsets = np.arange(len(self.donors))[:, None]
        boundaries = (self.cumulative_probabilities + offsets).ravel()
        indices = np.searchsorted(boundaries, recipients + quantiles.clip(1e-9, 1 - 1e-9))
        return np.asarray(self.donors.take(indices))
