"""Building HTML in which every string is text unless it came from `tag`."""

import html
from collections.abc import Iterable, Sequence

from ortcore.errors import printable


class Markup(str):
    pass


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """Children are text, Markup or iterables of those. In attribute names `_` stands for `-`."""
    pairs = "".join(
        f' {key.strip("_").replace("_", "-")}="{_render(value)}"'
        for key, value in attributes.items()
    )
    return Markup(f"<{name}{pairs}>{_render(children)}</{name}>")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Markup:
    body = (tag("tr", (tag("td", cell) for cell in row)) for row in rows)
    return tag("table", tag("tr", (tag("th", cell) for cell in header)), body)


def _render(content: object) -> str:
    if isinstance(content, Markup):
        return content
    if isinstance(content, Iterable) and not isinstance(content, str):
        return "".join(map(_render, content))
    return html.escape(printable(content))
