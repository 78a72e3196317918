"""Sample designs and response mechanisms: how a simulation gets survey data from a population.

A `SamplingStage` holds one stage's settings and builds a `SamplingScheme` on a frame. A
`SampleDesign` chains the schemes and draws a `Sample`. `ResponsePropensities` draw the response
indicators, and `FinitePopulation.observe_sample` returns the `SurveyData` that methods read.
"""
