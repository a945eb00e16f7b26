"""The gateway as a deployment behind Ray's own proxy, for Serve's config files."""

import os
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.routing import Router
from starlette.types import ASGIApp

from forebay.api.app import ServerConfig
from forebay.api.transport.access import AccessPolicy
from forebay.api.transport.http.guard import guard
from forebay.api.transport.request_tracker import RequestTracker
from forebay.cluster.deployment import MAX_REQUESTS, QUIET, replicas, runtime_env
from forebay.cluster.gateway import Gateway
from forebay.config.catalog import list_models, read_model_tables
from forebay.config.options import Options
from forebay.config.server_options import AccessOptions, ClusterOptions, OtlpOptions, ProcessOptions, RepositoryOptions
from forebay.runtime.errors import StartupError

T = TypeVar("T")


class Ingress:
    def __init__(self, replicas: DeploymentHandle, config: ServerConfig, access: AccessOptions) -> None:
        """The API key comes from the environment, since Ray shows a Serve config to whoever asks."""
        key = os.environ.get("FOREBAY_API_KEY") or None
        # The gateway refuses every change itself. The guard's remedy would be a flag that does not exist here.
        access = replace(access, api_key=(key,) if key else (), allow_remote_admin=not key)
        policy = AccessPolicy(access, "localhost", loopback=False)
        gateway = Gateway(replicas, config)
        self._gateway = gateway
        self._app = guard(gateway.asgi, gateway.routes, policy, RequestTracker(), gateway.tracer)

    def __del__(self) -> None:
        self._gateway.close()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return Router(default=self._app)  # The router answers ASGI's lifespan events.


def build(args: dict[str, Any]) -> serve.Application:
    def take(kind: type[T], *names: str) -> T:
        wanted = names or [field.name for field in fields(kind)]  # type: ignore[arg-type]
        return kind(**{name: left.pop(name) for name in wanted if name in left})

    left = dict(args)
    counts = ClusterOptions(replicas=str(left.pop("replicas", 1))).counts
    sources = left.pop("model", None) or ()
    tables = read_model_tables(left.pop("models", {}), Path())
    name = left.pop("served_model_name", None)
    options = take(Options)
    repository = take(RepositoryOptions)
    access = take(AccessOptions, "allow_origin", "allow_host", "share_prefix_cache")
    process = take(ProcessOptions, "log_format", "log_exception_messages", "exit_timeout_secs")
    otlp = take(OtlpOptions)
    if left:
        raise StartupError(f"A Serve config's args cannot have {next(iter(left))!r}. Leave it out.")
    models = list_models([sources] if isinstance(sources, str) else sources, name, tables, options)
    config = ServerConfig(models, options, repository, otlp)
    config.check_replicable()
    ingress = serve.deployment(
        serve.ingress()(Ingress),
        name="Gateway",
        ray_actor_options={"num_cpus": 0, "runtime_env": runtime_env()},
        max_ongoing_requests=MAX_REQUESTS,
        graceful_shutdown_timeout_s=process.exit_timeout_secs,
        logging_config=QUIET,
    )
    return ingress.bind(replicas(config, counts, process), config, access)
