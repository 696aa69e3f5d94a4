"""Sizes and tables as people read them. Names and text from users stay text."""

import re

Rows = list[list[str]]  # A table, whose first row is the heading.


def size(nbytes: float) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= factor:
            return f"{nbytes / factor:,.{2 if unit == 'GB' else 1}f} {unit}"
    return f"{nbytes:.0f} B"


def duration(seconds: float) -> str:
    """Roughly, as befits an estimate."""
    if seconds < 100:
        return f"{max(round(seconds / 5) * 5, 5)} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} hours"


def figure(value: float | None, digits: int, error: float | None = None) -> str:
    if value is None:
        return "-"
    return f"{value:,.{digits}f}" + ("" if error is None else f" ± {error:,.{digits}f}")


def escaped(text: str) -> str:
    """For Markdown. It also keeps an address from becoming a link."""
    flat = re.sub(r"[\s\x00-\x1f\x7f]+", " ", text)
    return re.sub(r"[\\`*_\[\]<>|#&~$!@]|:(?=//)|(?<=www)\.", r"\\\g<0>", flat)


def markdown_table(rows: Rows) -> str:
    lines = ["| " + " | ".join(map(escaped, row)) + " |" for row in rows]
    return "\n".join([lines[0], "|" + "---|" * len(rows[0]), *lines[1:]])
