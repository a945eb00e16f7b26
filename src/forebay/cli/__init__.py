"""The `forebay` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

import sys
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter, config, validators

from forebay import __version__
from forebay.bench.options import BenchedOptions, BenchOptions
from forebay.cli import process, triton_flags
from forebay.cli.config_file import FLAG_TYPES, ConfigFile, apply_config_file
from forebay.cli.help import show_in_groups
from forebay.config.catalog import list_models
from forebay.config.options import ModelOptions, Options, flag
from forebay.config.server_options import (
    AccessOptions,
    CheckOptions,
    ClusterOptions,
    GrpcOptions,
    OtlpOptions,
    ProcessOptions,
    RepositoryOptions,
)
from forebay.runtime.errors import StartupError

app = App(
    name="forebay",
    help="Serve language models, fast, with the same bits under any load.",
    version=__version__,
    config=[config.Env("FOREBAY_", command=False, show=False), apply_config_file],
    help_formatter=show_in_groups,
    help_epilogue="Every flag has a variable: --max-model-len is FOREBAY_MAX_MODEL_LEN.",
    default_parameter=Parameter(negative=()),
)
FLAT = Parameter(name="*")
UNSPLIT = Parameter(env_var_split=lambda _, text: [text])
"""A key may hold spaces, so `AccessOptions` splits its own variables."""
Models = Annotated[tuple[str, ...], UNSPLIT]
ConfigFlag = Annotated[ConfigFile | None, Parameter(name="--config", accepts_keys=False, n_tokens=1, metavar="FILE")]


@app.command
def serve(
    model: Models = (),
    *,
    file: ConfigFlag = None,
    host: str = "127.0.0.1",
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))] = 8000,
    served_model_name: str | None = None,
    enable_auto_tool_choice: bool = False,
    options: Annotated[Options | None, FLAT] = None,
    grpc: Annotated[GrpcOptions | None, FLAT] = None,
    repository: Annotated[RepositoryOptions | None, FLAT] = None,
    access: Annotated[AccessOptions | None, FLAT, UNSPLIT] = None,
    process_options: Annotated[ProcessOptions | None, FLAT] = None,
    otlp: Annotated[OtlpOptions | None, FLAT] = None,
    cluster: Annotated[ClusterOptions | None, FLAT] = None,
) -> None:
    """Serve one or more models in one memory budget, a Triton model repository, or both.

    Parameters
    ----------
    model
        One or more of: a Hugging Face hub id, a folder, or a GGUF file (a path, or OWNER/NAME:Q4_K_M).
    file
        A TOML file with flags, and with models that each have their own names and options.
    host
        Address to listen on.
    port
        Port to listen on; 0 picks a free one.
    served_model_name
        The name that requests use for the model. The default is MODEL.
    enable_auto_tool_choice
        Accepted because vLLM needs it. A model can always choose to call a tool.
    """
    if len(model) > 1 or file:
        _refuse_second_values(sys.argv, model)
    process_options = process_options or ProcessOptions()
    process_options.apply()
    from forebay.api.app import ServerConfig
    from forebay.cli.listener import ListenConfig

    listen_config = ListenConfig(host, port, grpc or GrpcOptions(), access or AccessOptions(), process_options)
    options = options or Options()
    models = list_models(model, served_model_name, file.models if file else {}, options)
    server_config = ServerConfig(models, options, repository or RepositoryOptions(), otlp or OtlpOptions())
    if cluster and cluster.replicas:
        from forebay.cli import replicas

        replicas.run(server_config, listen_config, cluster)
    else:
        from forebay.cli import server

        server.run(server_config, listen_config)


def _refuse_second_values(words: list[str], models: tuple[str, ...]) -> None:
    """vLLM takes several values after these flags. Here the second would be a MODEL, and a key would go to the hub."""
    for word, second_value in zip(words, words[2:], strict=False):
        if word in ("--api-key", "--lora-modules", "--allowed-media-domains") and second_value in models:
            raise StartupError(f"{word} takes one value. Repeat it for each, and put the models before the flags.")


@app.command
def chat(
    model: str,
    question: str | None = None,
    *,
    system: str | None = None,
    image: Annotated[tuple[Path, ...], UNSPLIT] = (),
    options: Annotated[ModelOptions | None, FLAT] = None,
) -> None:
    """Chat with a model in the terminal, or answer one question or piped text and exit.

    Parameters
    ----------
    model
        A Hugging Face hub id, a folder, or a GGUF file: a path, OWNER/NAME/FILE.gguf or OWNER/NAME:Q4_K_M.
    question
        A question to answer. It follows any text that is piped in.
    system
        A system prompt.
    image
        An image file to send with the question, or with the first message. It may be given more than once.
    """
    from forebay.cli.terminal import run

    run(model, Options(**vars(options or ModelOptions()), max_num_seqs=1), question, system, image)


@app.command
def batch(
    requests: Path,
    /,
    *,
    output: Annotated[Path, Parameter(alias="-o")],
    model: str | None = None,
    served_model_name: str | None = None,
    options: Annotated[Options | None, FLAT] = None,
) -> None:
    """Run an OpenAI batch file, with no server. Run it again to resume, and to retry the lines that failed.

    Parameters
    ----------
    requests
        A JSON Lines file, with a custom_id, method, url and body on each line.
    output
        The file for the results.
    model
        A model, as for `serve`. The default is the one that the lines name.
    served_model_name
        The name that the lines use for --model.
    """
    from forebay.cli.batch import run

    run(requests, output, model, served_model_name, options or Options())


@app.command
def plan(
    model: Models = (),
    *,
    file: ConfigFlag = None,
    options: Annotated[Options | None, FLAT] = None,
    grpc: Annotated[GrpcOptions | None, FLAT] = None,
    otlp: Annotated[OtlpOptions | None, FLAT] = None,
) -> None:
    """Print how `serve` would divide its memory, without loading a model or downloading its safetensors.

    Parameters
    ----------
    model
        One or more models, as for `serve`.
    file
        A TOML file, as for `serve`.
    """
    from forebay.cli.planner import run

    options = options or Options()
    models = list_models(model, None, file.models if file else {}, options)
    run(models, options, grpc is not None and grpc.grpc_port is not None, otlp.span_bytes if otlp else 0)


@app.command
def check(folders: Annotated[list[Path], UNSPLIT], /, *, options: Annotated[CheckOptions | None, FLAT] = None) -> None:
    """Report everything that would stop a repository's models from loading, with remedies. Nothing is served.

    Parameters
    ----------
    folders
        One or more Triton model repositories, or single models' folders.
    """
    from forebay.cli.check import run

    run(folders, options or CheckOptions())


@app.command
def bench(
    model: str,
    *,
    load: Annotated[BenchOptions | None, FLAT] = None,
    options: Annotated[BenchedOptions | None, FLAT] = None,
) -> None:
    """Measure throughput and latency, and how much of this machine a local model uses.

    Parameters
    ----------
    model
        A model, as for `serve`, or the URL of any OpenAI-compatible server.
    """
    from forebay.cli.bench import run

    run(model, load or BenchOptions(), options or BenchedOptions())


def _refuse_tritons_flags(words: list[str]) -> None:
    """Point someone who gives `serve` a flag that only Triton has to the command that takes it."""
    only_tritons = triton_flags.FLAGS - set(map(flag, FLAG_TYPES))
    for word in words:
        name = word.partition("=")[0]
        if name in only_tritons:
            raise StartupError(f"{name} is a flag of Triton's. Run `tritonserver`, which Forebay installs, instead.")


def _run() -> None:
    if sys.argv[1:2] == ["serve"]:
        _refuse_tritons_flags(sys.argv)
    app()


def main() -> None:
    process.run(_run)
