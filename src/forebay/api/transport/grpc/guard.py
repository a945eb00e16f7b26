"""The checks that a gRPC call passes before its method sees it or its request is read, and its errors' statuses."""

import asyncio
import logging
import time
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import grpc

from forebay.api.transport.access import AccessLevel, AccessPolicy
from forebay.api.transport.grpc.calls import GrpcRoute
from forebay.api.transport.grpc.hang_up import split_peer
from forebay.api.transport.refusals import count_if_refusal
from forebay.api.transport.request_tracker import ID_HEADER, RequestTracker
from forebay.runtime.errors import UNEXPECTED, Code, ForebayError
from forebay.runtime.spans import Tracer, annotate, record_error, serving
from forebay.serving.client import CLIENT

log = logging.getLogger(__name__)
Serve = Callable[[Any], Awaitable[bytes | None]]
"""Serves a call from its context, and returns the reply if the method is unary."""

STATUSES = {
    Code.INVALID_ARGUMENT: grpc.StatusCode.INVALID_ARGUMENT,
    Code.CONTEXT_LENGTH_EXCEEDED: grpc.StatusCode.INVALID_ARGUMENT,
    Code.TOO_LARGE: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Code.ALREADY_EXISTS: grpc.StatusCode.ALREADY_EXISTS,
    Code.CANCELLED: grpc.StatusCode.CANCELLED,
    Code.UNAUTHENTICATED: grpc.StatusCode.UNAUTHENTICATED,
    Code.PERMISSION_DENIED: grpc.StatusCode.PERMISSION_DENIED,
    Code.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Code.MODEL_NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Code.METHOD_NOT_ALLOWED: grpc.StatusCode.UNIMPLEMENTED,
    Code.CLIENT_TIMEOUT: grpc.StatusCode.DEADLINE_EXCEEDED,
    Code.BODY_TOO_LARGE: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Code.UNSUPPORTED_ENCODING: grpc.StatusCode.UNIMPLEMENTED,
    Code.OVERLOADED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Code.HEADERS_TOO_LARGE: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Code.INTERNAL: grpc.StatusCode.INTERNAL,
    Code.UNKNOWN: grpc.StatusCode.UNKNOWN,
    Code.UNSUPPORTED: grpc.StatusCode.UNIMPLEMENTED,
    Code.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    Code.ENGINE_FAILURE: grpc.StatusCode.UNKNOWN,
}


@dataclass(frozen=True)
class GrpcGuard:
    policy: AccessPolicy
    tracker: RequestTracker
    tracer: Tracer | None = None

    def wrap(self, route: GrpcRoute, serve: Serve) -> Callable[[object, Any], Awaitable[bytes | None]]:
        """Return the function that gRPC calls for a route. It gives each call an id, a log line and a span."""

        async def handle(_: object, context: Any) -> bytes | None:
            metadata = dict(context.invocation_metadata() or ())
            if not (self.tracer and route.has_span):
                return await answer(metadata, context)
            method = route.path.removeprefix("/")
            with serving(self.tracer.request_span(route.span_name or method, metadata)):
                annotate({"rpc.system.name": "grpc", "rpc.method": method})
                return await answer(metadata, context)

        async def answer(metadata: dict[str, str], context: Any) -> bytes | None:
            started_at = time.monotonic()
            request_id = self.tracker.assign_id(metadata.get(ID_HEADER, ""))
            status = "CANCELLED"
            try:
                reply = await self._serve(route, serve, metadata.get("authorization", ""), context)
                status = (context.code() or grpc.StatusCode.OK).name
                # Trailing metadata costs a small call about 7%, and initial metadata a whole round in gRPC's core.
                if status != "OK" or ID_HEADER in metadata or self.tracker.logs_requests:
                    context.set_trailing_metadata([(ID_HEADER, request_id)])
                return reply
            finally:
                annotate({"rpc.response.status_code": status})
                self.tracker.log_request("gRPC", route.path, status, started_at)

        return handle

    async def _serve(self, route: GrpcRoute, serve: Serve, authorization: str, context: Any) -> bytes | None:
        """An error's status is set, not raised: an abort's traceback would keep the request until a collection."""
        try:
            self._check(route, authorization, context)
            return await serve(context)
        except ForebayError as error:
            record_error(error.code, str(error))
            count_if_refusal(error.code)
            cut_short = error.code is Code.ENGINE_FAILURE and self.tracker.stopping
            context.set_code(STATUSES[Code.UNAVAILABLE if cut_short else error.code])
            context.set_details(route.protocol.error_body(error))
            traceback.clear_frames(error.__traceback__)
        except asyncio.CancelledError as error:
            traceback.clear_frames(error.__traceback__)
            raise
        except grpc.aio.BaseError:  # The client has gone.
            record_error(Code.CANCELLED)
        except Exception:
            log.exception("A call failed.")
            record_error(Code.INTERNAL)
            context.set_code(grpc.StatusCode.INTERNAL)
            context.set_details(UNEXPECTED)
        return None

    def _check(self, route: GrpcRoute, authorization: str, context: Any) -> None:
        self.policy.check_key(route.access, authorization)
        if route.access in (AccessLevel.WORK, AccessLevel.CHANGE):
            address, _ = split_peer(context.peer())
            CLIENT.set(self.policy.identify(authorization, address))
            self.tracker.check_running()
            if not route.handler.long_lived:
                self.tracker.track()
