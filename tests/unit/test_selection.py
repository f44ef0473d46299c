import pytest
from hypothesis import given
from hypothesis import strategies as st

from ckpteval.core.settings import Select
from ckpteval.planning.selection import steps_matching


def chosen(steps, /, **rule):
    return sorted(
        steps_matching(Select(**rule), {step: step / 100 - 1e-9 for step in steps}, steps)
    )


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({}, [30, 60, 90, 120, 150, 180, 210, 300]),
        ({"every": 100}, [120, 210, 300]),
        ({"every": 100, "min": 130}, [210, 300]),
        ({"steps": [60, 61]}, [60]),
        ({"steps": 30, "every": 200}, [30, 210]),
        ({"min": 60, "max": 120}, [60, 90, 120]),
        ({"latest": 2, "max": 200}, [150, 180]),
        ({"latest": True}, [300]),
        ({"log_spaced": {"count": 4, "max": 1000}}, [30, 120]),
        ({"log_spaced": {"count": 3}, "min": 30}, [30, 120, 300]),
        ({"by": "epoch", "every": 1.5}, [150, 300]),
        ({"by": "epoch", "steps": [0.9]}, [90]),
    ],
)
def test_rules(rule, expected):
    assert chosen([30, 60, 90, 120, 150, 180, 210, 300], **rule) == expected


def test_step_zero_is_a_multiple():
    assert chosen([0, 5, 10], every=10) == [0, 10]


@given(
    st.sets(st.integers(0, 5000), min_size=1).map(sorted),
    st.integers(0, 5000),
    st.sampled_from([{"every": 300}, {"log_spaced": {"count": 12, "max": 4000}}]),
)
def test_a_growing_run_keeps_its_earlier_choices(steps, now, rule):
    so_far = [step for step in steps if step <= now]
    assert chosen(so_far, **rule) == [step for step in chosen(steps, **rule) if step <= now]


def test_a_checkpoint_with_no_epoch_is_passed_over():
    assert steps_matching(Select(by="epoch", every=1), {1: None, 2: 1.0}, {1, 2}) == {2}
