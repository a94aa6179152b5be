"""What every command shares: options, progress, errors, output and exit status."""

import json
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer
from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from vllm_hwplugin.devices import DEVICE_VARIABLE, DEVICES
from vllm_hwplugin.errors import BadInput, one_line

if TYPE_CHECKING:
    from matplotlib.figure import Figure

EXIT_FINDING = 1
EXIT_BAD_INPUT = 2
QUIET_SETTINGS = {
    "VLLM_LOGGING_LEVEL": "ERROR",
    "TRANSFORMERS_VERBOSITY": "error",
    "TORCH_LOGS": "-torch.utils.cpp_extension",
}

DeviceOption = Annotated[
    str, typer.Option(envvar=DEVICE_VARIABLE, help=f"One of {', '.join(DEVICES)}.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print only JSON on stdout.")]
PlotOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Draw the result to a .png, .svg or .pdf file."),
]
TrustRemoteCodeOption = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run Python code that the model brings.")
]


def _console(stderr: bool = False) -> Console:
    """A console that takes no text for markup, and wraps only for a terminal."""
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else 200
    return Console(file=stream, width=width, markup=False, emoji=False, highlight=False)


def printable(text: object) -> str:
    """`text` with control characters spelled out, so that a file cannot steer the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


@contextmanager
def _quiet_libraries() -> Iterator[None]:
    """Only errors are logged, here and in child processes, unless the user sets a level."""
    for name, value in QUIET_SETTINGS.items():
        os.environ.setdefault(name, value)
    logger = logging.getLogger("vllm")  # vLLM applies its setting only when an engine starts.
    level = logger.level
    logger.setLevel(os.environ["VLLM_LOGGING_LEVEL"].upper())
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """vLLM logs to stdout, and vendor libraries write to its descriptor from C."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


@contextmanager
def working(message: str) -> Iterator[Callable[[str], None]]:
    """Surround all of a command's work, imports included. Yields a function that shows progress.

    Inside, whatever is printed goes to stderr, and `BadInput` becomes one line and status 2.
    """
    console = _console(stderr=True)
    try:
        with (
            _quiet_libraries(),
            _stdout_to_stderr(),
            console.status(Text(printable(message))) as status,
        ):
            yield lambda step: status.update(Text(printable(step)))
    except BadInput as error:
        console.print(f"error: {printable(error)}", soft_wrap=True)
        raise typer.Exit(EXIT_BAD_INPUT) from None


def table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None
) -> Table:
    """Cells are shown as plain text; pass a `rich.text.Text` to colour one."""
    result = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, show_edge=False)
    for column in columns:
        result.add_column(column, overflow="fold")
    for row in rows:
        result.add_row(*(cell if isinstance(cell, Text) else printable(cell) for cell in row))
    return result


def save_plot(figure: "Figure", path: Path) -> None:
    try:
        figure.savefig(path, bbox_inches="tight")
    except (OSError, ValueError) as error:
        raise BadInput(f"cannot write {path}: {one_line(error)}") from error


def finish(report: Any, shown: Iterable[RenderableType], *, as_json: bool, ok: bool) -> NoReturn:
    """Print `report` as JSON, or the lines and tables of `shown`; exit 0 if `ok`, else 1."""
    if as_json:
        typer.echo(json.dumps(report, indent=2, default=str))
    else:
        console = _console()
        for part in shown:
            console.print(printable(part) if isinstance(part, str) else part)
    raise typer.Exit(0 if ok else EXIT_FINDING)
