"""JSON settings files, however an editor saved them."""

import json
from pathlib import Path
from typing import Any

from vllm_hwplugin.errors import BadInput, one_line

MAX_JSON_BYTES = 16 * 2**20


def read_head(path: Path, size: int) -> bytes:
    """At most the first `size` bytes of a file."""
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error


def read_json(path: Path) -> dict[str, Any]:
    """The object in `path`. Given bytes, `json` accepts UTF-8, -16 and -32, with or without BOM."""
    raw = read_head(path, MAX_JSON_BYTES + 1)
    if len(raw) > MAX_JSON_BYTES:
        raise BadInput(f"{path} is larger than {MAX_JSON_BYTES >> 20} MiB, the limit for JSON")
    try:
        content = json.loads(raw)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise BadInput(f"{path} is not valid JSON: {error.msg} ({place})") from error
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not JSON text in UTF-8 or UTF-16: {one_line(error)}") from error
    if not isinstance(content, dict):
        raise BadInput(f"{path} does not hold a JSON object")
    return content
