"""The survey library. It takes and returns numpy arrays, and uses no files, study or dask.

    SurveyData -> weighting steps -> estimator -> variance estimator -> estimates

The simulator and `nrsim weight` both call it, through `nrsim.survey.method`.
"""
