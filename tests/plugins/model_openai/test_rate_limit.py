from hypothesis import given, settings
from hypothesis import strategies as st

from jianmu_core.providers import RateLimit


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 5), st.lists(st.integers(0, 70), max_size=30))
def test_a_request_goes_as_soon_as_the_last_minute_has_room(rpm, gaps):
    now, sent = 0, []
    limit = RateLimit(lambda: now)
    for gap in gaps:
        now += gap
        earliest = max(now, sent[-rpm] + 60) if len(sent) >= rpm else now
        while delay := limit.take(rpm):
            now += delay
        assert now == earliest
        sent.append(now)


def test_a_short_pause_does_not_end_a_long_one():
    limit = RateLimit(lambda: 0)
    limit.pause(30)
    limit.pause(1)
    assert limit.take(None) == 30
