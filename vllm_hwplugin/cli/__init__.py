"""The `vllm-hwplugin` command.

Each command imports torch and vLLM inside its function, so that `--help` answers at once.
"""

from importlib.metadata import version
from typing import Annotated

import typer

from vllm_hwplugin.cli.bench import bench
from vllm_hwplugin.cli.check import check
from vllm_hwplugin.cli.doctor import doctor
from vllm_hwplugin.cli.parity import parity

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(doctor)
app.command()(parity)
app.command()(bench)
app.command()(check)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"vllm-hwplugin {version('vllm-hwplugin')}")
        raise typer.Exit


@app.callback()
def main(
    _version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Show what runs where, and check that it is right.

    Exit status: 0 when all is well, 1 for a finding, 2 for bad input.

    Example: vllm-hwplugin doctor Qwen/Qwen3-8B
    """
