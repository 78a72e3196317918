"""Convert tables to the arrays that `nrsim.survey` works on.

A simulation's population (`population`) and a real sample (`real_sample`) both become a
`FinitePopulation` through `finite_population`. `control_totals` reads a real sample's totals.
"""
