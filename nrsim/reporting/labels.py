"""Labels for methods, scenarios and estimands, abbreviated to fit a table or a figure."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import takewhile

from nrsim.base.labels import CUSTOM_STATISTIC_LABEL, Estimand
from nrsim.base.text import sanitize_label
from nrsim.results.quoting import MAX_QUOTED_LENGTH, quote_name
from nrsim.results.summary import RunSummary

# The maximum length of a method's row label, and of any other label.
SHORT_LABEL_LENGTH = 32
LONG_LABEL_LENGTH = 100
_NUMBER_SUFFIX_LENGTH = len(" #999")


def abbreviate_names(names: Sequence[str], max_length: int) -> list[str]:
    """Return distinct, sanitized labels of at most `max_length` characters for `names`.

    A long name is truncated so as to keep the text that distinguishes it from similar names. It
    gets its 1-based position as a suffix, such as " #3", which `list_abbreviation_notes` explains.
    """
    text_length = max_length - _NUMBER_SUFFIX_LENGTH
    full_names = [sanitize_label(name, None) for name in names]
    names_by_truncation = defaultdict(list)
    for name in full_names:
        names_by_truncation[sanitize_label(name, text_length)].append(name)

    def truncate_name(name: str) -> str:
        truncated_name = sanitize_label(name, text_length)
        colliding_names = names_by_truncation[truncated_name]
        matches = (len(set(characters)) == 1 for characters in zip(*colliding_names, strict=False))
        common_prefix = name[: sum(takewhile(bool, matches))]
        head_length = max_length // 4
        if len(colliding_names) == 1 or len(common_prefix) <= head_length:
            return truncated_name
        # Elide the middle of the common prefix, and resume at the word where the names differ.
        start = max(common_prefix.rfind(" ") + 1, len(common_prefix) - head_length, head_length)
        text = f"{name[:head_length]}...{name[start:]}"
        return text if len(text) <= text_length else f"{text[: text_length - 3]}..."

    # Escaping a control character can make two different names equal.
    name_counts = Counter(full_names)
    return [
        name
        if len(name) <= max_length and name_counts[name] == 1
        else f"{truncate_name(name)} #{number}"
        for number, name in enumerate(full_names, 1)
    ]


def build_method_labels(summary: RunSummary, max_length: int = SHORT_LABEL_LENGTH) -> list[str]:
    return abbreviate_names(summary.manifest.methods, max_length)


def build_scenario_labels(summary: RunSummary) -> list[str]:
    return abbreviate_names([scenario.name for scenario in summary.scenarios], LONG_LABEL_LENGTH)


def list_abbreviation_notes(summary: RunSummary, scenario_indices: Sequence[int] = ()) -> list[str]:
    """Return a sentence that expands each abbreviated label of a method or a listed scenario."""
    method_names = summary.manifest.methods
    scenario_names = [scenario.name for scenario in summary.scenarios]
    notes = []
    for noun, names, indices, max_length in (
        ("Method", method_names, range(len(method_names)), SHORT_LABEL_LENGTH),
        ("Scenario", scenario_names, scenario_indices, LONG_LABEL_LENGTH),
    ):
        long_indices = [i for i in indices if len(sanitize_label(names[i], None)) > max_length]
        if long_indices:
            long_labels = abbreviate_names(names, MAX_QUOTED_LENGTH)
            notes += [f"{noun} #{i + 1} is {quote_name(long_labels[i])}." for i in long_indices]
    return notes


def describe_estimand(estimand: Estimand) -> str:
    """Return a label such as "Mean of smoker, region=north"."""
    label = sanitize_label(estimand.outcome, LONG_LABEL_LENGTH)
    if estimand.estimand != CUSTOM_STATISTIC_LABEL:
        label = f"{sanitize_label(estimand.estimand.capitalize(), LONG_LABEL_LENGTH)} of {label}"
    if estimand.domain != "all":
        label += f", {sanitize_label(estimand.domain, LONG_LABEL_LENGTH)}"
    return label
