"""Calibration: weights that reproduce control totals (Deville and Särndal, 1992).

`step` has the weighting step and its linearization. It collects the `control_totals`, forms the
calibration `equations`, and passes them to the `solver`.
"""

from nrsim.survey.weighting.calibration.step import CalibrationStep

__all__ = ["CalibrationStep"]
