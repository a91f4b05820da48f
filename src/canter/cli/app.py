"""The list of commands."""

from typing import Annotated

import typer

from canter.cli.batch import batch
from canter.cli.bench import bench
from canter.cli.embed import embed
from canter.cli.inspect import inspect
from canter.cli.library import list_models, pull, rm
from canter.cli.options import with_flags
from canter.cli.perplexity import perplexity
from canter.cli.profile import profile
from canter.cli.run import run
from canter.cli.serve import serve

# Plain help, since importing rich would double its time.
app = typer.Typer(
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for command in (run, serve, batch, embed, bench, profile, inspect, perplexity):
    app.command()(with_flags(command))
app.command("pull")(pull)
app.command("list")(with_flags(list_models))
app.command("rm")(rm)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"canter {version('canter')}")
        raise typer.Exit


@app.callback()
def _canter(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Run language models on kernels compiled for this machine."""
