"""Users' text, made safe for a terminal."""

import unicodedata


def printable(text: str) -> str:
    """One line, with escape sequences and direction overrides spelt out rather than obeyed."""
    return "".join(
        repr(char)[1:-1] if unicodedata.category(char) in ("Cc", "Cf", "Cs", "Zl", "Zp") else char
        for char in text
    )
