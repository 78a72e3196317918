"""A setting that a later release adds changes no result, and invalidates no run directory."""

import pytest
from pydantic import create_model

from tests.studies import MODEL_KINDS


def get_non_default_settings(settings):
    return settings.to_table(repr, include_defaults=False)


@pytest.mark.parametrize("model_class", MODEL_KINDS.values())
def test_new_model_setting_changes_no_stream_label_or_default_fingerprint(model_class):
    extended_class = create_model("ExtendedModel", __base__=model_class, shrinkage=(float, 0.5))
    original = model_class()
    default = extended_class()
    customized = extended_class(shrinkage=0.1)
    assert default.stream_label == customized.stream_label == original.stream_label
    assert get_non_default_settings(default) == get_non_default_settings(original)
    assert get_non_default_settings(customized) != get_non_default_settings(original)
    assert customized.cache_key != default.cache_key
