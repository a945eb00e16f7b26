"""Stateful models that add up a sequence's values, and their configs."""

STATE = """state { input_name: "OLD" output_name: "NEW" data_type: TYPE_INT32 dims: [1]
    initial_state { name: "first" data_type: TYPE_INT32 dims: [1] zero_data: true } }"""
SUM_BY_ROW = """
sums = {}

def execute(self, requests):
    if any("dies" in request.parameters() for request in requests):
        os._exit(1)
    for row, request in enumerate(requests):
        if get(request, "READY").item():
            self.sums[row] = get(request) + (0 if get(request, "START").item() else self.sums.get(row, -1000))
    return [reply(Y=self.sums.get(row, get(request))) for row, request in enumerate(requests)]
"""
"""It knows a sequence only by its row in the batch, as a model under the direct strategy may."""
SUM_IN_STATE = """
def answer(self, request):
    total = get(request) + get(request, "OLD")
    return reply(Y=total, NEW=total)
"""
COUNTS_DOWN = """
left = {}

def execute(self, requests):
    for request in requests:
        id, sender = request.correlation_id(), request.get_response_sender()
        if not get(request, "READY").item():
            continue
        if get(request, "START").item():
            self.left[id] = int(get(request).item())
        self.left[id] -= 1
        sender.send(reply(Y=np.int32([[self.left[id]]])), flags=0 if self.left[id] else FINAL)
        if self.left[id]:
            request.set_release_flags(pb.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
"""
"""An iterative model, which sends one response in each execution."""


def controls():
    return "".join(
        f'control_input {{ name: "{kind}" control {{ kind: CONTROL_SEQUENCE_{kind} int32_false_true: [0, 1] }} }}\n'
        for kind in ("START", "READY")
    )


def sequence_batching(*settings, rows=2, idle=3_600_000_000):
    return (
        f"max_batch_size: {rows} sequence_batching {{ max_sequence_idle_microseconds: {idle} {' '.join(settings)} }}\n"
    )
