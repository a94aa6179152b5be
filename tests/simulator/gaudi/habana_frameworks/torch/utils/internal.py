import os

_LAZY = os.environ.get("PT_HPU_LAZY_MODE") == "1"


def is_lazy():
    return _LAZY
