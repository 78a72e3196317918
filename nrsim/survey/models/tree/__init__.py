"""Decision tree algorithms.

`structure` represents any fitted tree, and `distributions` has CHAID's p-values. The other modules
implement the survey regression tree, in which a resampling test decides whether a node splits.
"""
