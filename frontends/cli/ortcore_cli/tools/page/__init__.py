"""`explain` as one self-contained HTML page."""

from ortcore_cli.tools.page.sections import render_page

__all__ = ["render_page"]
