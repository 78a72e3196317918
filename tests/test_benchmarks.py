"""Every kind of model, step, stage, estimator, statistic and replicate scheme has a benchmark."""

from benchmarks import components
from nrsim.survey.models.model import Model


def test_every_kind_has_a_benchmark(monkeypatch):
    assert components.find_untimed_kinds() == []
    monkeypatch.delitem(components.CASES[Model], "`cart`")
    assert components.find_untimed_kinds() == ["Model 'cart'"]
