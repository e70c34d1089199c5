"""Shows the tables of a report or a profile in a notebook."""

import html
import json
from typing import Any

_CELL = "padding: 0.15em 0.7em; white-space: nowrap; text-align: "
_REPEATS = f"{_CELL}right; vertical-align: middle"


def tables_as_html(tables: str) -> str:
    """Takes the JSON that the native module makes of them."""
    return "\n".join(map(_table, json.loads(tables)))


def _table(table: dict[str, Any]) -> str:
    title = f"<p><b>{html.escape(table['title'])}</b></p>"
    if not table["blocks"]:
        return title
    styles = [_CELL + ("right" if column["is_number"] else "left") for column in table["columns"]]

    def cells(tag: str, texts: list[str]) -> str:
        pairs = zip(styles, texts, strict=True)
        return "".join(f'<{tag} style="{s}">{html.escape(text)}</{tag}>' for s, text in pairs)

    rows = [f"<th></th>{cells('th', [column['heading'] for column in table['columns']])}"]
    for block in table["blocks"]:
        first, *rest = (cells("td", row) for row in block["rows"])
        count, style = "", _REPEATS
        if block["repeats"] > 1:
            count, style = f"{block['repeats']} &times;", f"{_REPEATS}; border-right: 2px solid"
        rows += [f'<td rowspan="{1 + len(rest)}" style="{style}">{count}</td>{first}', *rest]
    # Jupyter would otherwise take a name between dollar signs for a formula.
    start = '<table class="tex2jax_ignore mathjax_ignore">'
    return "\n".join([title, start, *(f"<tr>{row}</tr>" for row in rows), "</table>"])
