"""How a task is cut into pieces, on a clock that the test advances."""

import types

import pytest

from ckpteval.worker import pace
from ckpteval.worker.pace import Pace, TooLong


def pieces_of(own, monkeypatch, examples, seconds_for, batch=None):
    """Score the examples. Return each piece's length and time, and the time that was wasted."""
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(pace, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    todo, sizes, pieces = list(range(examples)), [100] * examples, []
    while todo:
        piece, stopwatch, started = own.next_piece(todo, sizes, batch), own.stopwatch(), clock.now
        seconds = seconds_for(len(piece))
        try:
            for done in range(1, len(piece) + 1):
                clock.now += seconds / len(piece)
                if not batch:
                    stopwatch.check(done / len(piece))
        except TooLong as dropped:
            own.note_dropped(piece, 100 * len(piece), dropped.seconds)
            continue
        own.note_done(piece, 100 * len(piece), clock.now - started, batch)
        pieces.append((len(piece), seconds))
        todo = todo[len(piece) :]
    own.note_end(clock.now)
    return pieces, clock.now - sum(seconds for _, seconds in pieces)


def test_a_short_task_is_one_piece(monkeypatch):
    pieces, wasted = pieces_of(Pace(), monkeypatch, 1000, lambda n: n / 64)
    assert len(pieces) == 1 and wasted == 0


def test_a_long_task_loses_a_second_once_and_keeps_its_pieces(monkeypatch):
    own = Pace()
    pieces, wasted = pieces_of(own, monkeypatch, 3200, lambda n: n / 16)
    assert max(seconds for _, seconds in pieces) <= 20 and len(pieces) < 20 and 1 <= wasted < 1.5
    assert pieces_of(own, monkeypatch, 3200, lambda n: n / 16) == (pieces, 0)


def test_only_a_jobs_first_long_task_loses_any_work(monkeypatch):
    short, first, second = paces = Pace(), Pace(), Pace()
    pieces_of(short, monkeypatch, 100, lambda n: n / 16)
    first.start_like(paces)
    assert pieces_of(first, monkeypatch, 3200, lambda n: n / 16)[1] >= 1
    second.start_like(paces)
    pieces, wasted = pieces_of(second, monkeypatch, 3200, lambda n: n / 12)
    assert wasted == pytest.approx(0, abs=1e-6) and max(seconds for _, seconds in pieces) <= 22


def test_pieces_shrink_for_a_checkpoint_that_is_much_slower(monkeypatch):
    own = Pace()
    pieces_of(own, monkeypatch, 1000, lambda n: n / 100)
    pieces, _ = pieces_of(own, monkeypatch, 1000, lambda n: n / 10)
    assert max(seconds for _, seconds in pieces) <= 30


@pytest.mark.parametrize(
    ("seconds_for", "first_lengths"),
    [
        (lambda n: -(-n // 64) * 5, [64, 128, 128, 128]),
        (lambda n: 1 + 1.5 * n, [64, 32, 16, 16]),
        (lambda n: 90 + n / 10, [64, 32, 64, 64]),
    ],
    ids=["quick batches", "bound by compute", "bound by steps"],
)
def test_text_is_generated_in_full_batches_unless_smaller_ones_cost_little(
    monkeypatch, seconds_for, first_lengths
):
    pieces, _ = pieces_of(Pace(), monkeypatch, 1024, seconds_for, batch=64)
    assert [length for length, _ in pieces[:4]] == first_lengths
