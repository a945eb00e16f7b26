"""The `forebay` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

import logging
import os
import sys
from typing import Annotated

from cyclopts import App, Parameter, config, validators

from forebay import __version__
from forebay.cli.signals import exit_at_once_on_signals
from forebay.errors import ForebayError
from forebay.options import ModelOptions, Options

app = App(
    name="forebay",
    help="Serve language models, fast, with the same bits under any load.",
    version=__version__,
    config=config.Env("FOREBAY_", command=False),
    default_parameter=Parameter(negative=()),
)
FLAT = Parameter(name="*")


@app.command
def serve(
    model: str,
    *,
    host: str = "127.0.0.1",
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))] = 8000,
    served_model_name: str | None = None,
    options: Annotated[Options | None, FLAT] = None,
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
def chat(model: str, *, system: str | None = None, options: Annotated[ModelOptions | None, FLAT] = None) -> None:
    """Chat with a model in the terminal.

    Parameters
    ----------
    model
        A Hugging Face hub id, or a folder.
    system
        A system prompt.
    """
    from forebay.cli.terminal import run

    run(model, Options(**vars(options or ModelOptions()), max_num_seqs=1), system)


def main() -> None:
    exit_at_once_on_signals()
    # Compose files and shell scripts pass on an unset variable as an empty one.
    for name in [name for name, value in os.environ.items() if name.startswith("FOREBAY_") and not value]:
        del os.environ[name]
    log = logging.getLogger("forebay")  # A handler on the root would repeat the hub client's warnings.
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    try:
        app()
    except ForebayError as error:
        sys.exit(f"forebay: {error}")
