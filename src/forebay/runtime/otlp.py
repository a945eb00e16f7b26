"""Spans through OpenTelemetry's SDK, which exports them from a thread of its own. Import this only to turn tracing on.

The SDK's global provider and implicit context are not used, so Ray and other libraries in the process keep their own.
"""

import logging
import os
import threading
import time
from collections.abc import Mapping
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from forebay.runtime.errors import Code, StartupError
from forebay.runtime.spans import MAX_TEXT_BYTES, Attributes, Span, Tracer

log = logging.getLogger(__name__)
CLOSING_SECONDS = 0.5
"""A stopping server waits this long for the collector. The SDK would wait 30 s."""
WARNING_INTERVAL_SECONDS = 300
MAX_HEADER_LENGTH = 512
"""A longer `tracestate` or `traceparent` is ignored. W3C asks that a state of this length be passed on."""
_PROPAGATOR = TraceContextTextMapPropagator()
_HEADERS = "traceparent", "tracestate"


class OtlpTracer(Tracer):
    def __init__(
        self, endpoint: str, *, service_name: str | None, includes_prompts: bool, queue_size: int, batch_size: int
    ) -> None:
        """The SDK reads the sampler, the headers, the timeouts and the rest from the OTEL_ variables."""
        self._includes_prompts = includes_prompts
        try:
            self._provider = TracerProvider(resource=_resource(service_name), shutdown_on_exit=False)
            self._exporter = _exporter(endpoint)
            processor = BatchSpanProcessor(self._exporter, queue_size, max_export_batch_size=batch_size)
        except StartupError:
            raise
        except Exception as error:  # The SDK has no common type for the faults of its variables.
            raise StartupError(f"OpenTelemetry cannot start: {error}. Check the OTEL_ variables.") from None
        self._provider.add_span_processor(processor)
        self._tracer = self._provider.get_tracer("forebay")
        _limit_sdk_logging()

    def request_span(self, name: str, headers: Mapping[str, str]) -> Span:
        given = {key: headers[key] for key in _HEADERS if 0 < len(headers.get(key, "")) <= MAX_HEADER_LENGTH}
        epoch_ns = time.time_ns() - time.monotonic_ns()
        parent = _PROPAGATOR.extract(given, Context())
        span = self._tracer.start_span(name, parent, trace.SpanKind.SERVER, start_time=epoch_ns + time.monotonic_ns())
        return _SdkSpan(self._tracer, span, epoch_ns, self._includes_prompts)

    def close(self) -> None:
        flushing = threading.Thread(target=self._provider.shutdown, name="flush-spans", daemon=True)
        flushing.start()
        flushing.join(CLOSING_SECONDS)
        if flushing.is_alive():
            self._exporter.shutdown()  # This stops its retries.


class _SdkSpan(Span):
    def __init__(self, tracer: trace.Tracer, span: trace.Span, epoch_ns: int, includes_prompts: bool) -> None:
        """`epoch_ns` turns monotonic time into Unix time. A request's spans share it, so they nest exactly."""
        self.includes_prompts = includes_prompts
        self._tracer = tracer
        self._span = span
        self._epoch_ns = epoch_ns
        self._failed = False

    @property
    def recording(self) -> bool:
        return self._span.is_recording()

    def child(self, name: str, started_at: float) -> Span:
        span = self._tracer.start_span(name, self._context(), start_time=self._unix_ns(started_at))
        return _SdkSpan(self._tracer, span, self._epoch_ns, self.includes_prompts)

    def set(self, attributes: Attributes) -> None:
        given = ((name, value) for name, value in attributes.items() if value is not None)
        self._span.set_attributes({name: _bounded(value) if isinstance(value, str) else value for name, value in given})

    def fail(self, code: Code, message: str = "") -> None:
        if not self._failed:
            self._failed = True
            self._span.set_attribute("error.type", code.value)
            self._span.set_status(trace.StatusCode.ERROR, _bounded(message) if self.includes_prompts else None)

    def end(self, ended_at: float | None = None) -> None:
        self._span.end(self._unix_ns(time.monotonic() if ended_at is None else ended_at))

    def headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        _PROPAGATOR.inject(headers, self._context())
        return headers

    def _context(self) -> Context:
        return trace.set_span_in_context(self._span, Context())

    def _unix_ns(self, seconds: float) -> int:
        return self._epoch_ns + round(seconds * 1e9)


def _bounded(text: str) -> str:
    """Cut a text short, and replace its lone surrogates, which protobuf cannot encode."""
    return text[:MAX_TEXT_BYTES].encode(errors="replace")[:MAX_TEXT_BYTES].decode(errors="ignore")


def _resource(service_name: str | None) -> Resource:
    name = service_name or OTELResourceDetector().detect().attributes.get(SERVICE_NAME) or "forebay"
    return Resource.create({SERVICE_NAME: name})


def _setting(name: str) -> str:
    """Return one of the exporter's variables. The form for traces overrides the general one."""
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")


def _exporter(endpoint: str) -> SpanExporter:
    protocol = _setting("PROTOCOL") or "grpc"
    if protocol == "grpc":
        os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # Its core would print a line for each failed handshake.
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter

        # vLLM sends plain text to any address but an https one. With credentials, we leave the choice to the SDK.
        left_to_sdk = any(map(_setting, ("INSECURE", "HEADERS", "CERTIFICATE", "CLIENT_CERTIFICATE")))
        return GrpcExporter(endpoint, insecure=None if left_to_sdk else True)
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter

        url = urlsplit(endpoint)
        if url.scheme not in ("http", "https"):
            raise StartupError(
                "With http/protobuf, --otlp-traces-endpoint is a URL. Start it with http:// or https://."
            )
        return HttpExporter(endpoint if url.path.strip("/") else url._replace(path="/v1/traces").geturl())
    raise StartupError(f"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL is {protocol!r}. Give grpc or http/protobuf.")


class _OccasionalWarning(logging.Handler):
    """Passes on one of the SDK's warnings every so often. It logs each retry, and each span that it drops."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._silent_until = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        now = time.monotonic()
        if now >= self._silent_until:
            self._silent_until = now + WARNING_INTERVAL_SECONDS
            log.warning("Spans may be lost. Check the OTLP collector. OpenTelemetry says: %s", record.getMessage())


def _limit_sdk_logging() -> None:
    sdk = logging.getLogger("opentelemetry")
    sdk.handlers = [_OccasionalWarning()]
    sdk.propagate = False
    logging.getLogger("opentelemetry.trace").setLevel(logging.CRITICAL)  # It would quote a client's bad `tracestate`.
