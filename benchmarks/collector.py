"""An OTLP collector on loopback, over gRPC and over HTTP, which keeps every span that it gets."""

import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)


@dataclass(frozen=True)
class ReceivedSpan:
    message: Any
    service: str

    @property
    def name(self) -> str:
        return self.message.name

    @property
    def attributes(self) -> dict[str, Any]:
        return _attributes(self.message)


class Collector:
    def __init__(self) -> None:
        self.spans: list[ReceivedSpan] = []
        self.headers: Mapping[str, str] = {}
        """The headers of the latest export."""
        self.answering = threading.Event()
        """Clear this to make exports hang."""
        self.answering.set()
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                body = self.rfile.read(int(self.headers["content-length"]))
                if self.path == "/v1/traces":
                    collector._receive(ExportTraceServiceRequest.FromString(body), dict(self.headers))
                self.send_response(200 if self.path == "/v1/traces" else 404)
                self.send_header("content-length", "0")
                self.end_headers()

            def log_message(self, *_: object) -> None:
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._grpc = grpc.server(ThreadPoolExecutor(4))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self._grpc)
        self.http_url = f"http://127.0.0.1:{self._http.server_port}"
        self.grpc_url = f"grpc://127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"

    def __enter__(self) -> Self:
        self._grpc.start()
        threading.Thread(target=self._http.serve_forever, args=[0.1], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.answering.set()
        self._grpc.stop(None).wait()
        self._http.shutdown()
        self._http.server_close()

    def Export(self, request: Any, context: Any) -> Any:
        self._receive(request, dict(context.invocation_metadata()))
        return ExportTraceServiceResponse()

    def _receive(self, request: Any, headers: Mapping[str, str]) -> None:
        self.headers = headers
        self.answering.wait()
        for group in request.resource_spans:
            service = _attributes(group.resource)["service.name"]
            self.spans += [ReceivedSpan(span, service) for scope in group.scope_spans for span in scope.spans]


def _attributes(message: Any) -> dict[str, Any]:
    return {entry.key: _plain(entry.value) for entry in message.attributes}


def _plain(value: Any) -> Any:
    kind = value.WhichOneof("value")
    return list(map(_plain, value.array_value.values)) if kind == "array_value" else getattr(value, kind)
