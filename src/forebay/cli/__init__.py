"""The `forebay` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

import logging
import sys
from typing import Annotated

from cyclopts import App, Parameter, config, validators

from forebay import __version__
from forebay.errors import ForebayError
from forebay.options import Options

app = App(
    name="forebay",
    help="Serve language models, fast, with the same bits under any load.",
    version=__version__,
    config=config.Env("FOREBAY_", command=False),
    default_parameter=Parameter(negative=()),
)
FlatOptions = Annotated[Options | None, Parameter(name="*")]


@app.command
def serve(
    model: str,
    *,
    host: str = "127.0.0.1",
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))] = 8000,
    served_model_name: str | None = None,
    options: FlatOptions = None,
) -> None:
    """Serve a model over OpenAI's API.

    Parameters
    ----------
    model
        A Hugging Face hub id, or a folder.
    host
        Address to listen on.
    port
        Port to listen on; 0 picks a free one.
    served_model_name
        The name that requests use for the model. The default is MODEL.
    """
    from forebay.cli.server import run

    run(model, options or Options(), host, port, served_model_name)


@app.command
def chat(model: str, *, system: str | None = None, options: FlatOptions = None) -> None:
    """Chat with a model in the terminal.

    Parameters
    ----------
    model
        A Hugging Face hub id, or a folder.
    system
        A system prompt.
    """
    from forebay.cli.terminal import run

    run(model, options or Options(), system)


def main() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("forebay").setLevel(logging.INFO)
    try:
        app()
    except ForebayError as error:
        sys.exit(f"forebay: {error}")
