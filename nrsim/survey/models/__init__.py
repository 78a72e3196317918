"""Response propensity models and outcome models.

Each kind is a subclass of `model.Model`. The study file finds the kinds by importing every module
directly in this package, so those modules import heavy libraries lazily.
"""
