"""Selection of the estimands that fit in a table."""

import pytest

from nrsim.base.labels import Estimand
from nrsim.reporting.selection import select_for_tables
from tests.results.synthetic_runs import (
    WARNINGS_AS_ERRORS,
    create_directory,
    make_scenario,
    read_summary,
)

pytestmark = WARNINGS_AS_ERRORS


@pytest.mark.parametrize(
    ("max_estimands", "expected_count"), [(2, 2), (4, 2), (5, 5), (8, 8), (13, 11), (20, 20)]
)
def test_select_for_tables_keeps_domain_groups_whole(tmp_path, max_estimands, expected_count):
    region_domains = [f"region={level}" for level in range(3)]
    crossed_domains = [f"{region}, sex={sex}" for region in region_domains for sex in "fm"]
    domains = ["all", *region_domains, *crossed_domains]
    estimands = [Estimand(outcome, "mean", domain) for outcome in "xy" for domain in domains]
    directory = create_directory(tmp_path, [make_scenario("S", [1] * 20)], ["a"], estimands)
    selection = select_for_tables(read_summary(directory), max_estimands=max_estimands)
    selected = [estimands[index] for index in selection.estimand_indices]
    assert len(selected) == expected_count
    for outcome in "xy":
        selected_domains = {estimand.domain for estimand in selected if estimand.outcome == outcome}
        assert "all" in selected_domains
        for group in (region_domains, crossed_domains):
            assert selected_domains.issuperset(group) or selected_domains.isdisjoint(group)
