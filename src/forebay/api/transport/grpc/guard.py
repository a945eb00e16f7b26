"""The checks that a gRPC call passes before its method sees it or its request is read, and its errors' statuses."""

import asyncio
import logging
import time
import traceback
from functools import lru_cache

from grpc import StatusCode

from forebay.api.transport.access import AccessLevel, AccessPolicy
from forebay.api.transport.grpc.calls import GrpcCall, GrpcRoute
from forebay.api.transport.grpc.headers import STATUS_OK, encode, encode_status
from forebay.api.transport.refusals import count_if_refusal
from forebay.api.transport.request_tracker import ID_HEADER, RequestTracker
from forebay.runtime.errors import UNEXPECTED, Code, ForebayError
from forebay.runtime.spans import Tracer, annotate, record_error, serving
from forebay.serving.client import CLIENT

log = logging.getLogger(__name__)
REMEMBERED_CLIENTS = 64
WORK_LEVELS = AccessLevel.WORK, AccessLevel.CHANGE
STATUSES = {
    Code.INVALID_ARGUMENT: StatusCode.INVALID_ARGUMENT,
    Code.CONTEXT_LENGTH_EXCEEDED: StatusCode.INVALID_ARGUMENT,
    Code.TOO_LARGE: StatusCode.RESOURCE_EXHAUSTED,
    Code.ALREADY_EXISTS: StatusCode.ALREADY_EXISTS,
    Code.CANCELLED: StatusCode.CANCELLED,
    Code.UNAUTHENTICATED: StatusCode.UNAUTHENTICATED,
    Code.PERMISSION_DENIED: StatusCode.PERMISSION_DENIED,
    Code.NOT_FOUND: StatusCode.NOT_FOUND,
    Code.MODEL_NOT_FOUND: StatusCode.NOT_FOUND,
    Code.METHOD_NOT_ALLOWED: StatusCode.UNIMPLEMENTED,
    Code.CLIENT_TIMEOUT: StatusCode.DEADLINE_EXCEEDED,
    Code.BODY_TOO_LARGE: StatusCode.RESOURCE_EXHAUSTED,
    Code.UNSUPPORTED_ENCODING: StatusCode.UNIMPLEMENTED,
    Code.OVERLOADED: StatusCode.RESOURCE_EXHAUSTED,
    Code.HEADERS_TOO_LARGE: StatusCode.RESOURCE_EXHAUSTED,
    Code.INTERNAL: StatusCode.INTERNAL,
    Code.UNKNOWN: StatusCode.UNKNOWN,
    Code.UNSUPPORTED: StatusCode.UNIMPLEMENTED,
    Code.UNAVAILABLE: StatusCode.UNAVAILABLE,
    Code.ENGINE_FAILURE: StatusCode.UNKNOWN,
}


class GrpcGuard:
    def __init__(self, policy: AccessPolicy, tracker: RequestTracker, tracer: Tracer | None) -> None:
        self.policy = policy
        self.tracker = tracker
        self.tracer = tracer
        self._identify = lru_cache(REMEMBERED_CLIENTS)(policy.identify)

    async def serve(self, route: GrpcRoute, call: GrpcCall) -> None:
        """Serve a call to its end. It gets an id, a log line and a span."""
        if not (self.tracer and route.has_span):
            return await self._answer(route, call)
        method = route.path.removeprefix("/")
        with serving(self.tracer.request_span(route.span_name or method, call.metadata)):
            annotate({"rpc.system.name": "grpc", "rpc.method": method})
            return await self._answer(route, call)

    async def _answer(self, route: GrpcRoute, call: GrpcCall) -> None:
        """No error leaves this, since its traceback would keep the request in memory until a collection."""
        started_at = time.monotonic()
        request_id = self.tracker.assign_id(call.metadata.get(ID_HEADER, ""))
        status = "OK"
        trailers = STATUS_OK
        try:
            self._check(route, call)
            await call.serve(route.handler)
        except (Exception, asyncio.CancelledError) as error:
            code, details = self._describe(route, error)
            traceback.clear_frames(error.__traceback__)
            status = code.name
            trailers = encode_status(code, details)
        annotate({"rpc.response.status_code": status})
        self.tracker.log_request("gRPC", route.path, status, started_at)
        if status != "OK" or ID_HEADER in call.metadata or self.tracker.logs_requests:
            trailers += encode({ID_HEADER: request_id})
        call.stream.finish(trailers)

    def _describe(self, route: GrpcRoute, error: BaseException) -> tuple[StatusCode, str]:
        """Record an error, and return the status and the details that the client gets."""
        if isinstance(error, ForebayError):
            record_error(error.code, str(error))
            count_if_refusal(error.code)
            cut_short = error.code is Code.ENGINE_FAILURE and self.tracker.stopping
            return STATUSES[Code.UNAVAILABLE if cut_short else error.code], route.protocol.error_body(error)
        if isinstance(error, asyncio.CancelledError):
            record_error(Code.CANCELLED)
            return StatusCode.CANCELLED, ""
        log.error("A call failed.", exc_info=error)
        record_error(Code.INTERNAL)
        return StatusCode.INTERNAL, UNEXPECTED

    def _check(self, route: GrpcRoute, call: GrpcCall) -> None:
        authorization = call.metadata.get("authorization", "")
        self.policy.check_key(route.access, authorization)
        if route.access in WORK_LEVELS:
            CLIENT.set(self._identify(authorization, call.stream.address))
            self.tracker.check_running()
            if not route.handler.long_lived:
                self.tracker.track()
