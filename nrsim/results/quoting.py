"""Quote user-supplied names in sentences, so that "classes, raked" reads as one method."""

from collections.abc import Iterable

from nrsim.base.text import sanitize_label

MAX_QUOTED_LENGTH = 200


def quote_name(name: str) -> str:
    """Return `name` sanitized, truncated and enclosed in typographic double quotes."""
    return f"\u201c{sanitize_label(name, MAX_QUOTED_LENGTH)}\u201d"


def join_quoted_names(names: Iterable[str], max_count: int = 6) -> str:
    """Quote up to `max_count` of `names` and join them as "a, b and c" or "a, b and 3 more"."""
    items = [quote_name(name) for name in names]
    if len(items) > max_count:
        items[max_count:] = [f"{len(items) - max_count:,} more"]
    if len(items) < 2:
        return "".join(items)
    return f"{', '.join(items[:-1])} and {items[-1]}"
