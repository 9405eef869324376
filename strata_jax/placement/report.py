"""Shows where a plan's memory goes, as text or HTML."""

import html
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from strata_jax.sizes import format_size


class Use(NamedTuple):
    place: str  # a device's name, "host" or "disk"
    role: str
    what: str
    bytes: int


def _lines(uses: Sequence[Use], budgets: Mapping[str, int]) -> list[tuple[str, ...]]:
    lines: list[tuple[str, ...]] = [("device", "role", "what", "size")]
    for place in dict.fromkeys([*budgets, *(use.place for use in uses)]):
        totals: dict[tuple[str, str], int] = {}
        for use in uses:
            if use.place == place:
                totals[use.role, use.what] = totals.get((use.role, use.what), 0) + use.bytes
        lines += [(place, *label, format_size(size)) for label, size in totals.items()]
        room = f"of {format_size(budgets[place])}" if place in budgets else ""
        lines.append((place, "total", room, format_size(sum(totals.values()))))
    return lines


def text_table(uses: Sequence[Use], budgets: Mapping[str, int]) -> str:
    lines = _lines(uses, budgets)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join([*map(str.ljust, line[:-1], widths), line[-1].rjust(widths[-1])]) for line in lines)


def html_table(uses: Sequence[Use], budgets: Mapping[str, int]) -> str:
    def row(line: tuple[str, ...]) -> str:
        tag = "th" if line[1] in ("role", "total") else "td"
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in line) + "</tr>"

    return f"<table>{''.join(map(row, _lines(uses, budgets)))}</table>"
