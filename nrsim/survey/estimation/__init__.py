"""Statistics, and the estimators of the domain totals from which they are computed."""
