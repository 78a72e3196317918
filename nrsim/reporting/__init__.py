"""Present results as tables, figures, the written verdict and the HTML report.

`run.Run` is the entry point. `nrsim.results` computes the numbers, and defines the terms used here.
Names from a study file or a run directory are untrusted text, which each output format escapes.
"""
