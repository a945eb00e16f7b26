"""Describes the replicas to Ray Serve: their number, their resources and their request router."""

import logging
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle

from forebay.api.app import ServerConfig
from forebay.cluster.messages import TRANSPORT
from forebay.cluster.replica import Replica
from forebay.cluster.routing import PrefixRouter
from forebay.config.options import Options, read_size
from forebay.config.server_options import ProcessOptions
from forebay.memory.machine import DEFAULT_PERCENT
from forebay.runtime.errors import StartupError

log = logging.getLogger(__name__)
QUIET = {"enable_access_log": False, "log_level": "WARNING"}
MAX_REQUESTS = 8192
"""Requests wait in a replica's own queue, which knows priorities and refuses. At Ray's limit, probes would wait too."""


@contextmanager
def deployed(config: ServerConfig, counts: range, process: ProcessOptions) -> Iterator[DeploymentHandle]:
    """Runs the replicas without Ray's proxy. The name is stable, so that it replaces what a killed server left."""
    first = config.models[0].name if config.models else "repository"
    name = "-".join(["forebay", *re.findall(r"\w+", first, re.ASCII)])[:100]
    application = replicas(config, counts, process)
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
    serve.start(proxy_location="Disabled", logging_config=QUIET)
    try:
        try:
            handle = serve.run(application, name=name, route_prefix=None)
        except RuntimeError as error:
            found = re.search(r"\.StartupError: (.+)", str(error))
            raise StartupError(found[1] if found else f"The replicas did not start. {error}") from None
        yield handle
    finally:
        serve.delete(name)


def replicas(config: ServerConfig, counts: range, process: ProcessOptions) -> serve.Application:
    config, resources = _size_replica(config, counts[-1])
    running = max((spec.options.max_num_seqs for spec in config.models), default=config.options.max_num_seqs)
    scaling: dict[str, Any] = {"num_replicas": counts[0]}
    if len(counts) > 1:
        target = math.ceil(running / 8)
        bounds = {"min_replicas": counts[0], "max_replicas": counts[-1], "target_ongoing_requests": target}
        scaling = {"autoscaling_config": bounds}
    deployment = serve.deployment(
        Replica,
        ray_actor_options=resources | {"runtime_env": runtime_env()},
        max_ongoing_requests=MAX_REQUESTS,
        max_queued_requests=running + config.options.max_queued,
        request_router_config=RequestRouterConfig(
            request_router_class=PrefixRouter, request_router_kwargs={"running": running}
        ),
        graceful_shutdown_timeout_s=process.exit_timeout_secs,
        max_constructor_retry_count=2,
        logging_config=QUIET,
        **scaling,
    )
    return deployment.bind(config, process)


def runtime_env() -> dict[str, Any]:
    """Adds our variables to the application's runtime environment, which Serve would otherwise replace."""
    inherited = dict(ray.get_runtime_context().runtime_env)
    return inherited | {"env_vars": inherited.get("env_vars", {}) | TRANSPORT}


def _size_replica(config: ServerConfig, max_replicas: int) -> tuple[ServerConfig, dict[str, Any]]:
    """Returns one replica's config, and the resources that it declares to Ray.

    Unless --memory and --threads say otherwise, a replica is sized so that `max_replicas` fit on the present nodes.
    """
    options = config.options
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    has_gpu = any(node.get("GPU") for node in nodes)
    gpus = max((_gpu_count(spec.options, has_gpu) for spec in config.models), default=0)
    nodes = [node for node in nodes if node.get("CPU") and node.get("GPU", 0) >= gpus]
    if not nodes and not (options.threads and options.memory and "%" not in options.memory):
        raise StartupError("The cluster has no node for a replica yet. Give --memory as a size, and --threads.")
    per_node = math.ceil(max_replicas / max(1, len(nodes)))
    cores = min((node.get("CPU", 0) for node in nodes), default=0)
    node_memory = min((node.get("memory", 0) for node in nodes), default=0)
    memory = read_size("--memory", options.memory or f"{DEFAULT_PERCENT // per_node}%", int(node_memory))
    if nodes and memory > max(node.get("memory", 0) for node in nodes):
        log.warning("No node has %s for a replica. Lower --memory, unless Ray is to add one.", options.memory)
    cpus = options.threads or cores // per_node or math.floor(100 * cores / per_node) / 100
    sized = config.with_options(memory=str(memory), threads=max(1, int(cpus)))
    return sized, {"num_cpus": cpus, "num_gpus": gpus, "memory": memory}


def _gpu_count(options: Options, cluster_has_gpu: bool) -> int:
    """Returns the GPUs that a model needs. A replica's models share theirs."""
    uses_gpu = options.device == "cuda" or (cluster_has_gpu and "cpu" not in (options.device, options.backend))
    return options.tensor_parallel_size if uses_gpu else 0
