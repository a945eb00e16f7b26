"""Replicas on Ray Serve. A Serve config file names `forebay.cluster:application`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray.serve import Application

__all__ = ["application"]


def application(args: dict[str, Any]) -> "Application":
    """`args` are the flags of `forebay serve`, as keywords."""
    from forebay.cluster.ingress import build

    return build(args)
