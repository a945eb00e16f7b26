"""The engine's side of a logits post-processor, where the order of events is hard to arrange from the Python API."""

from forebay.engine.messages import ProcessedLogits
from forebay.engine.post_processing import MAX_HOLD_SECONDS
from tests.engine.simulation import simulate, text
from tests.support.engines import generate


def test_a_sequence_that_is_set_aside_during_an_overlapped_step_comes_back(monkeypatch):
    engine, backend = simulate(max_running=2, overlaps=True)
    plain_output = backend._output

    def with_logits(chunk):
        output = plain_output(chunk)
        if any(row.returns_logits for row in chunk.samples):
            output.sampled, output.logits = [], b"logits"
        return output

    monkeypatch.setattr(backend, "_output", with_logits)
    scheduler, post_processing = engine.scheduler, engine._post_processing
    engine.apply(generate(1, text(3, 1), 100))
    engine.apply(generate(2, text(3, 2), 100, post_processed=True))
    engine.step()
    [logits] = post_processing.take_logits()

    scheduler._preempt(scheduler.running[2])
    engine.apply(generate(3, text(3, 3), 1, priority=-1))
    engine.step()  # The third request frees its place, so the step that is submitted ahead has the second again.
    assert 2 in [sequence.request.id for sequence in engine._in_flight.plan.sequences]
    backend.clock.now += 2 * MAX_HOLD_SECONDS
    post_processing.advance()
    assert post_processing.take_set_aside() == [2]
    engine.step()

    engine.apply(ProcessedLogits(2, logits.position, logits.values))
    assert [sequence.request.id for sequence in scheduler.waiting] == [2]
