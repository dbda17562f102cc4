"""Text that is safe to show."""


def printable(text: str) -> str:
    """Users' text with its control characters spelled out, so that a terminal only shows it."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))
