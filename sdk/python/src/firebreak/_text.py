"""Keeps text from a guest from acting on a terminal."""


def plain(text: str) -> str:
    """Spells out every character that is not printable."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
