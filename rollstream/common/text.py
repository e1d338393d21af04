"""Users' text, on its way to a terminal."""


def printable(text: object, keep: str = "") -> str:
    """With "?" for each character that could steer a terminal, other than those in `keep`."""
    return "".join(each if each.isprintable() or each in keep else "?" for each in str(text))
