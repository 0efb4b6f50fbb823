"""Users' text, made safe for a terminal."""

import unicodedata


def printable(text: str) -> str:
    """One line, with escape sequences and direction overrides spelt out rather than obeyed."""
    return "".join(
        repr(char)[1:-1] if unicodedata.category(char) in ("Cc", "Cf", "Cs", "Zl", "Zp") else char
        for char in text
    )


def aligned(table: list[list[str]], left: int) -> list[str]:
    """Rows padded into columns: the first `left` flush left, the rest flush right. Nothing is cut short."""
    widths = [max(map(_width, column)) for column in zip(*table, strict=True)]
    lines = []
    for row in table:
        gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = [row[i] + gap if i < left else gap + row[i] for i, gap in enumerate(gaps)]
        lines.append("  ".join(cells))
    return lines


def _width(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(char) in "WF" for char in text)
    return len(text) + wide - sum(unicodedata.combining(char) > 0 for char in text)
