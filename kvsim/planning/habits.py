"""What a log shows of its users: how much of the time a session is at work, and when the traffic comes.

A session is open from its first request to its last, except during breaks in work, such as nights. While it is open it
is at work, except for the part of each pause that exceeds `--max-gap`. All times here are in seconds.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from kvsim.trace.trace import SECOND, Trace

# A longer pause is a night or a day off. The developer is then away, and not idle at the busy hour.
BREAK_HOURS = 8.0
# Nothing in a log says just where a break begins, so the range of the share at work covers these choices too.
_OTHER_BREAK_HOURS = (4.0, 12.0)

_HOUR = 3600
_DAY = 24 * _HOUR
_DAYS_TO_SHOW_WORKING_HOURS = 3
# A day has real traffic if it has this share of a typical day's requests, in this many of its five-minute slots.
_LEAST_SHARE_OF_A_TYPICAL_DAY = 0.1
_SLOT = 300
_LEAST_SLOTS_A_DAY = 6
_DAYS_IN_A_WORKING_WEEK = 5
_LONG_WEEKEND = 4 * _DAY


@dataclass(frozen=True, kw_only=True)
class Habits:
    """How the sessions of a log use their time. `working_hours` is None if the log has too few days to show them."""

    at_work_share: float
    at_work_share_low: float
    at_work_share_high: float
    requests_per_hour_at_work: float
    working_hours: float | None


@dataclass(frozen=True, kw_only=True)
class _Turns:
    """For each request, the time from its arrival until the next one of its session, or until the session ends."""

    session: np.ndarray
    start: np.ndarray
    answered: np.ndarray
    """When this request and all earlier ones of its session had ended, but no later than `stop`."""
    at_work_until: np.ndarray
    stop: np.ndarray

    @classmethod
    def of(cls, trace: Trace, max_gap: float) -> "_Turns":
        order = np.lexsort((trace.arrival, trace.session))
        session = trace.session[order]
        start = trace.arrival[order] / SECOND
        is_last = np.append(session[1:] != session[:-1], True)
        ends_by_session = np.split(trace.end[order] / SECOND, np.flatnonzero(is_last)[:-1] + 1)
        answered = np.concatenate([np.maximum.accumulate(ends) for ends in ends_by_session])
        stop = np.where(is_last, answered, np.roll(start, -1))
        return cls(
            session=session,
            start=start,
            answered=np.minimum(answered, stop),
            at_work_until=np.minimum(answered + max_gap, stop),
            stop=stop,
        )

    def seconds_by_session(self, break_hours: float, hour_of_day: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Return how long each session is at work, and how long it is open: in all, or in one hour of the day."""
        is_break = self.stop - self.answered > break_hours * _HOUR

        def total(until: np.ndarray) -> np.ndarray:
            until = np.where(is_break, self.answered, until)
            seconds = until - self.start if hour_of_day is None else _seconds_in_hour(self.start, until, hour_of_day)
            return np.bincount(self.session, seconds)

        return total(self.at_work_until), total(self.stop)


def find_habits(trace: Trace, max_gap: float) -> Habits:
    """Measure a log. With three days of real traffic, the share at work is that of the busiest hour of the day."""
    turns = _Turns.of(trace, max_gap)
    working_hours = None
    busy_hour = None
    if (profile := _daily_profile(trace, turns)) is not None:
        busy_hour = int(profile.argmax())
        working_hours = float(profile.sum() / profile.max())
    estimates = [
        _share_with_interval(*turns.seconds_by_session(break_hours, busy_hour))
        for break_hours in (BREAK_HOURS, *_OTHER_BREAK_HOURS)
    ]
    shares, lows, highs = zip(*estimates, strict=True)
    # A simulated agent waits `max_gap` at a break too, so that wait counts toward its rate of requests.
    seconds_at_work = float((turns.at_work_until - turns.start).sum())
    return Habits(
        at_work_share=shares[0],
        at_work_share_low=min(lows),
        at_work_share_high=max(highs),
        requests_per_hour_at_work=len(trace) * _HOUR / max(seconds_at_work, 1 / SECOND),
        working_hours=working_hours,
    )


def mean_requests_per_hour(trace: Trace) -> float:
    """Return the rate of requests around the clock, without the stretches in which the log has no real traffic.

    Nights count. So do weekends, if the log is long enough to show that they are part of its rhythm.
    """
    arrivals = np.sort(trace.arrival) / SECOND
    day, days_with_traffic = _days_with_traffic(arrivals)
    if len(days_with_traffic):
        arrivals = arrivals[np.isin(day, days_with_traffic)]
    longest_silence = _LONG_WEEKEND if len(days_with_traffic) >= _DAYS_IN_A_WORKING_WEEK else _DAY
    silences = np.diff(arrivals)
    # A log that is nothing but long silences has that for its rhythm.
    seconds = silences[silences <= longest_silence].sum() or silences.sum()
    return len(arrivals) * _HOUR / max(float(seconds), 1)


def _share_with_interval(at_work: np.ndarray, open_: np.ndarray) -> tuple[float, float, float]:
    """Return the share of the open time that is at work, and its 95% interval, taking the sessions as a sample."""
    if not at_work.any():
        return 1.0, 1.0, 1.0
    share = min(float(at_work.sum() / open_.sum()), 1.0)
    # A few long sessions can outweigh the rest, and then the sample is smaller than their count.
    sample_size = float(open_.sum() ** 2 / np.square(open_).sum())
    variance = float(np.square(at_work - share * open_).sum() / open_.sum() ** 2)
    # A few sessions may agree by chance. So allow for one more that is as unlike them as a share can be.
    variance += share * (1 - share) / sample_size**2
    degrees_of_freedom = max(round(sample_size) - 1, 1)
    # The margin is a factor, so that the low end stays above 0. It is capped once the high end is well past 1.
    margin = stdtrit(degrees_of_freedom, 0.975) * math.sqrt(variance) / share
    margin = min(margin, math.log(2 / share))
    return share, share * math.exp(-margin), min(share * math.exp(margin), 1.0)


def _daily_profile(trace: Trace, turns: _Turns) -> np.ndarray | None:
    """Return the mean sessions at work in each hour of the day, or None if too few days have real traffic."""
    if trace.starts.rule != "recorded":
        return None
    day, days_with_traffic = _days_with_traffic(turns.start)
    if len(days_with_traffic) < _DAYS_TO_SHOW_WORKING_HOURS:
        return None
    counted = np.isin(day, days_with_traffic)
    start = turns.start[counted]
    is_break = turns.stop - turns.answered > BREAK_HOURS * _HOUR
    stop = np.where(is_break, turns.answered, turns.at_work_until)[counted]
    # A log begins and ends within a day, so it covers some hours of the day once more than others.
    logged_from = np.maximum(days_with_traffic, start.min())
    logged_until = np.minimum(days_with_traffic + _DAY, stop.max())
    at_work = np.array([_seconds_in_hour(start, stop, hour).sum() for hour in range(24)])
    logged = np.array([_seconds_in_hour(logged_from, logged_until, hour).sum() for hour in range(24)])
    return at_work / logged if at_work.any() else None


def _days_with_traffic(arrivals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the day of each arrival, and the days that have real traffic. A day is given by the time it begins.

    Days begin in the log's quietest hours, since midnight on its clock may fall in the middle of the working day.
    """
    by_hour = np.bincount((arrivals % _DAY // _HOUR).astype(int), minlength=24)
    around_each_hour = sum(np.roll(by_hour, shift) for shift in range(-2, 4))
    day_begins = int(np.argmin(around_each_hour)) * _HOUR
    day = arrivals - (arrivals - day_begins) % _DAY
    days, day_index, requests = np.unique(day.round(), return_inverse=True, return_counts=True)
    _, first_of_each_slot = np.unique(arrivals // _SLOT, return_index=True)
    slots = np.bincount(day_index[first_of_each_slot], minlength=len(days))
    # The median is over requests, so that many days with a stray request cannot make such a day typical.
    typical_requests = np.median(requests[day_index])
    has_traffic = (requests >= _LEAST_SHARE_OF_A_TYPICAL_DAY * typical_requests) & (slots >= _LEAST_SLOTS_A_DAY)
    return days[day_index], days[has_traffic]


def _seconds_in_hour(start: np.ndarray, stop: np.ndarray, hour_of_day: int) -> np.ndarray:
    """Return how much of each span falls in this hour, on whatever days."""

    def since_time_zero(moments: np.ndarray) -> np.ndarray:
        days, time_of_day = np.divmod(moments, _DAY)
        return days * _HOUR + np.clip(time_of_day - hour_of_day * _HOUR, 0, _HOUR)

    return since_time_zero(stop) - since_time_zero(start)
