"""The interface that Taylor linearization and replication share."""

import numpy as np

from nrsim.base.arrays import FloatArray


class VarianceEstimator:
    """Estimates the variances of one method's estimates on one sample."""

    @property
    def degrees_of_freedom(self) -> int:
        """The degrees of freedom of the t distribution for confidence intervals."""
        raise NotImplementedError

    def compute_variances(self) -> FloatArray:
        """Return the variance of each estimate."""
        raise NotImplementedError

    def compute_standard_errors(self) -> FloatArray:
        """Return the standard error of each estimate. A negative variance estimate counts as 0."""
        return np.sqrt(np.maximum(self.compute_variances(), 0))
