"""`forebay check`: find the repositories in some folders, check their models, and print what was found."""

import os
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import uvloop

from forebay.api.app import Application, ServerConfig
from forebay.config.options import Options
from forebay.config.server_options import CheckOptions, ProcessOptions, RepositoryOptions
from forebay.pipelines.repository.check import ModelVerdict, RepositoryCheck
from forebay.pipelines.repository.folders import RepositoryFolders, is_model_folder
from forebay.runtime.errors import StartupError


class Target(NamedTuple):
    """Repositories that one server would have, and the models to check in them."""

    roots: tuple[Path, ...]
    names: list[str]


def run(paths: Sequence[Path], options: CheckOptions) -> None:
    """Exit with status 1 if any model would not load."""
    ProcessOptions(log_level="warning", log_exception_messages=True).apply()
    targets = _find_targets([Path(os.path.abspath(path)) for path in paths])  # noqa: PTH100 (a link keeps its name)
    verdicts: list[ModelVerdict] = []
    for target in targets:
        found = uvloop.run(_check(target, options))
        if len(targets) > 1:
            print(f"In {target.roots[0]}")
        for name, verdict in sorted(found.items()):
            print(_describe(name, verdict))
        verdicts += found.values()
    accepted = sum(not verdict.problems for verdict in verdicts)
    outcome = "configs are accepted. No model's file was opened" if options.configs_only else "models load"
    print(f"{accepted} of {len(verdicts)} {outcome}.")
    if partial := sum(verdict.lacks_members and not verdict.problems for verdict in verdicts):
        print(f"Ensembles that were accepted without their members, and so may still fail to load: {partial}.")
    if accepted < len(verdicts):
        sys.exit(1)


def _find_targets(paths: list[Path]) -> list[Target]:
    """Each path is a repository or a model's folder. A single one may also be a tree that has repositories in it."""
    roots: dict[Path, None] = {}
    names: list[str] = []
    for path in paths:
        if not path.is_dir():
            raise StartupError(f"{path} is not a folder. Give a model repository, or one model's folder.")
        if is_model_folder(path):
            roots[path.parent] = None
            names.append(path.name)
            continue
        if len(paths) == 1 and not any(map(is_model_folder, path.iterdir())):
            nested = sorted({config.parent.parent for config in path.rglob("config.pbtxt")})
            if nested:
                return [Target((root,), _model_names(root)) for root in nested]
        roots[path] = None
        names += _model_names(path)
    if not names:
        raise StartupError(f"There is no model in {paths[0]}. Give the folder that holds the models' folders.")
    return [Target(tuple(roots), names)]


def _model_names(root: Path) -> list[str]:
    return list(RepositoryFolders(RepositoryOptions(model_repository=(root,)), Options.device).scan())


async def _check(target: Target, given: CheckOptions) -> dict[str, ModelVerdict]:
    repository_options = RepositoryOptions(
        model_repository=target.roots,
        model_config_name=given.model_config_name,
        disable_auto_complete_config=given.disable_auto_complete_config,
    )
    options = Options(device=given.device, memory=given.memory)
    async with AsyncExitStack() as held:
        repository = None
        if not given.configs_only:  # This is a server with no ports, which starts with no model loaded.
            config = ServerConfig((), options, replace(repository_options, model_control_mode="explicit"))
            app = await Application.open(config, held, grpc=True)
            assert app.repository_api
            repository = app.repository_api.repository
        check = RepositoryCheck(RepositoryFolders(repository_options, options.device), repository)
        for name in target.names:
            await check.check(name)
    return check.verdicts


def _describe(name: str, verdict: ModelVerdict) -> str:
    lines = [f"{name}: {'cannot load' if verdict.problems else 'ok'}"]
    lines += ["  - " + problem.replace("\n", "\n    ") for problem in verdict.problems]
    if verdict.lacks_members:
        lines.append("  Its members were not checked, because no other config lies beside it.")
    return "\n".join(lines)
