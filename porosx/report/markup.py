"""HTML in which every string is text unless this module made it."""

from __future__ import annotations

import html
from collections.abc import Iterable

from porosx.report.strings import printable


class Markup(str):
    """A string that is already HTML."""


Content = str | Iterable["Content"]


def tag(name: str, /, *children: Content, **attributes: object) -> Markup:
    """An element. An attribute is written `class_` for `class` and `aria_label` for `aria-label`."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(printable(str(value)))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{written}>{_join(children)}</{name}>")


def _join(content: Content) -> str:
    if isinstance(content, Markup):
        return content
    if isinstance(content, str):
        return html.escape(printable(content), quote=False)
    return "".join(map(_join, content))
