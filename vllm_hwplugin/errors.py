"""The error for input that the user can correct."""


class BadInput(ValueError):
    """A file, model or option that cannot be used. The message is one line naming the cause."""


class Unsupported(BadInput):
    """A well-formed file that uses something whose meaning we do not know."""


def one_line(error: BaseException) -> str:
    """The first paragraph of another library's error, as one line."""
    paragraph = str(error).strip().split("\n\n")[0]
    return " ".join(paragraph.split()) or type(error).__name__
