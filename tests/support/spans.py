"""A caller's trace, and the spans that a collector has received for it."""

import secrets

from tests.support.server import until

PROMPTLY = {"OTEL_BSP_SCHEDULE_DELAY": "10"}
"""With these variables, a server exports its spans at once."""
PHASES = [("queue", []), ("prefill", []), ("decode", [])]


class Trace:
    def __init__(self, collector, flags="01"):
        self._collector = collector
        self.id = secrets.token_bytes(16)
        self.caller = secrets.token_bytes(8)
        self.headers = {"traceparent": f"00-{self.id.hex()}-{self.caller.hex()}-{flags}"}

    @property
    def spans(self):
        return [span for span in self._collector.spans if span.message.trace_id == self.id]

    def span(self, name):
        """Wait for the one span of this name."""
        [span] = until(lambda: [span for span in self.spans if span.name == name])
        return span

    def tree(self, count=1):
        """Wait for the request's span and `count` spans in all. Return them as nested pairs of name and children."""
        until(lambda: self._children(self.caller) and len(self.spans) >= count)
        reached = []

        def below(id):
            children = sorted(self._children(id), key=lambda span: span.message.start_time_unix_nano)
            reached.extend(children)
            return [(span.name, below(span.message.span_id)) for span in children]

        [tree] = below(self.caller)
        assert len({span.message.span_id for span in reached}) == len(self.spans)
        assert all(0 < span.message.start_time_unix_nano <= span.message.end_time_unix_nano for span in reached)
        return tree

    def _children(self, id):
        return [span for span in self.spans if span.message.parent_span_id == id]
