"""What a follower does once it has loaded: it repeats rank 0's calls on its own shards."""

from collections.abc import Callable, Iterable, Sequence

from forebay.backends.protocol import Backend, Collect
from forebay.engine.ranks.calls import Call, Done, decode_arguments, with_positions


def follow(backends: Sequence[Backend], calls: Iterable[Call], send: Callable[[object], None]) -> None:
    """Nobody reads a follower's outputs. It collects each step only because at most two may be in flight."""
    in_flight: dict[int, Collect] = {}
    for call in calls:
        backend = backends[call.backend]
        arguments = decode_arguments(call)
        if call.method == "submit":
            chunks, timings = arguments
            previous = in_flight.get(call.backend)
            in_flight[call.backend] = backend.submit([with_positions(chunk) for chunk in chunks], timings)
            if previous:
                previous()
        else:
            getattr(backend, call.method)(*arguments)
        if call.confirm:
            send(Done())
