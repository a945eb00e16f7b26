"""The requests that a stateful model's worker is given."""

from collections.abc import Callable

from forebay.pipelines.request import InferRequest, InferResponse
from forebay.pipelines.tensors import Tensors
from forebay.runtime.spans import Span


class SequenceStep(InferRequest):
    """One execution of a request. The worker's responses go to the request's line, which takes the state from them."""

    def __init__(
        self, request: InferRequest, state_outputs: list[str], deliver: Callable[["SequenceStep", InferResponse], None]
    ) -> None:
        outputs = dict.fromkeys([*request.requested_outputs, *state_outputs])
        super().__init__(request.inputs, outputs, request.id, request.parameters, request.origin)
        self.request = request
        self.output_account = request.output_account
        self.client = request.client
        self.window = request.window
        self.consumers = request.consumers
        self.depth = request.depth
        self.executed = False
        """Whether the execution is over. A model may answer before or after that."""
        self._deliver = deliver
        request.on_cancel = self.cancel

    @property
    def span(self) -> Span | None:
        return self.request.span

    def respond(self, response: InferResponse) -> None:
        if response.final:
            self._finish(response.error)
        self._deliver(self, response)


class NullRequest(InferRequest):
    """Fills the row of a slot that has no request, so that the rows after it keep their places. Nobody reads it."""

    def __init__(self, inputs: Tensors, neighbour: InferRequest) -> None:
        super().__init__(inputs)
        self.output_account = neighbour.output_account
        self.client = neighbour.client
        self.parent_span = None
        self.cancelled = True
