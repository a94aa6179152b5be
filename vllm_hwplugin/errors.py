"""The error for input that the user can correct."""


class BadInput(ValueError):
    """A file, model or option that cannot be used. The message is one line naming the cause."""


def one_line(error: BaseException) -> str:
    """The first paragraph of another library's error, as one line."""
    paragraph = str(error).strip().split("\n\n")[0]
    return " ".join(paragraph.split()) or type(error).__name__
