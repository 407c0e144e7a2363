"""The features from which `adaptive` predicts reuse.

Each feature of a finished request is rounded to one of a few *levels*, mostly on a logarithmic scale. The model in
`_hazard_model.py` has weights for each level. Some features describe the request itself, and others the habits of its
agent, which are tracked here.
"""

import math
from typing import NamedTuple

import numpy as np

from kvsim import Request, Stop
from kvsim.policies._hazard_model import HazardModel
from kvsim.policies._records import record_type


class Features(NamedTuple):
    """The level of each feature of a finished request, or ABSENT where a feature does not apply."""

    constant: int
    share_lost: int  # how much of one prompt the agent's next prompt usually drops
    new_tokens: int  # the prompt's tokens that no earlier request had
    stop_and_kind: int
    gap_after_such_output: int  # the agent's usual gap after an answer of about this length
    output_tokens: int
    duration: int
    times_seen: int  # how many earlier requests used the deepest of its reused blocks
    input_tokens: int
    tool_calls: int  # how many the agent has made since it last ended a turn
    last_gap: int
    longest_recent_gap: int
    tool: int
    agent: int


ABSENT = -1
# Only this many of the first features say anything about abandoned blocks.
NUM_ABANDONED_FEATURES = 3
# The signals that `adaptive:without=` can switch off, with their features. Hints and the queue are no features.
SIGNALS = {
    "stop": ("stop_and_kind", "tool_calls"),
    "gaps": ("gap_after_such_output", "last_gap", "longest_recent_gap", "agent"),
    "output": ("output_tokens", "duration"),
    "abandoned": ("share_lost",),
    "seen": ("times_seen",),
    "size": ("new_tokens", "input_tokens"),
    "tools": ("tool",),
    "hints": (),
    "queue": (),
}
# How far a feature's weights are expected to lie from 0, as a variance.
DEFAULT_PRIOR_VARIANCE = 0.07
PRIOR_VARIANCES = {"constant": 0.6, "new_tokens": 0.28, "input_tokens": 0.28, "tool": 0.6, "agent": 0.4}

# Most features mean different things in three contexts, and have separate levels for each. The first two contexts are
# the kinds of pause that can follow a request.
IN_TOOL_LOOP = 0
AT_END_OF_TURN = 1
NUM_PAUSE_KINDS = 2
FIRST_REQUEST = 2
NUM_CONTEXTS = 3
LEVELS_PER_CONTEXT = 24
LEVELS_PER_FEATURE = NUM_CONTEXTS * LEVELS_PER_CONTEXT

# An agent that returns is given a *seat*: a level of the `agent` feature for each kind of pause. There are a fixed
# number of seats, and the one that was given out longest ago is reused.
FIRST_SEAT_LEVEL = Features._fields.index("agent") * LEVELS_PER_FEATURE

NUM_OUTPUT_SIZES = 10
# The weight of the newest value in each moving average, and how far the longest recent gap fades with each request.
SHARE_LOST_SMOOTHING = 0.07
GAP_SMOOTHING = 0.2
LONGEST_GAP_DECAY = 0.3

# What is remembered of an agent. Gaps are stored as logarithms, and 0 means that none has been seen.
HABITS = record_type(
    [
        ("num_returns", np.int64),
        ("seat_number", np.int64),  # counts all the seats ever given out, from 1; or 0 if it never had one
        ("tool_calls", np.int64),
        ("share_lost", float),
        ("last_gap", float),
        ("longest_recent_gap", float),
        ("gap_by_output", float, NUM_PAUSE_KINDS * NUM_OUTPUT_SIZES),  # indexed by `output_class`
    ]
)


def log_level(value: float, levels_per_doubling: float) -> int:
    """Return the level of a value that is 0 or more, on a logarithmic scale."""
    return min(int(levels_per_doubling * math.log2(1 + value)), LEVELS_PER_CONTEXT - 1)


def gap_level(log_gap: float) -> int:
    """Return the level of a stored gap, with two levels for each doubling. Level 0 means that none has been seen."""
    if log_gap == 0:
        return 0
    return min(1 + int(2 / math.log(2) * log_gap), LEVELS_PER_CONTEXT - 1)


class Signals:
    """Tracks the habits of the latest `num_agents` agents, and works out each finished request's features."""

    def __init__(self, num_agents: int, num_seats: int, without: set[str]) -> None:
        if not without <= set(SIGNALS):
            raise ValueError(f"without must name signals from {sorted(SIGNALS)}, joined by +")
        unused_features = {feature for signal in without for feature in SIGNALS[signal]}
        self.is_used = np.array([feature not in unused_features for feature in Features._fields])
        self.num_abandoned_features = int(self.is_used[:NUM_ABANDONED_FEATURES].sum())
        self.sees_stop = "stop" not in without
        self.sees_output = "output" not in without
        self.num_seats = num_seats
        self.num_seats_given = 0
        # An agent's habits are in slot (id mod num_agents), until a newer agent takes that slot over.
        self.agent_in_slot = np.full(num_agents, -1)
        self.habits = np.empty(num_agents, HABITS)
        self.blank_habits = np.zeros(1, HABITS)

    def prior_variances(self) -> np.ndarray:
        """Return the prior variance of every level, in the order in which `write_levels` numbers them."""
        num_seat_levels = NUM_PAUSE_KINDS * self.num_seats
        num_levels = [num_seat_levels if name == "agent" else LEVELS_PER_FEATURE for name in Features._fields]
        variances = [PRIOR_VARIANCES.get(name, DEFAULT_PRIOR_VARIANCE) for name in Features._fields]
        return np.repeat(variances, num_levels)

    def note_arrival(self, request: Request, sent_at: float, num_seen_blocks: int, model: HazardModel) -> bool:
        """Update the habits of the request's agent, and return whether that agent has been here before.

        `sent_at` is when the request joined the engine's queue.
        """
        slot = request.agent % len(self.habits)
        if self.agent_in_slot[slot] != request.agent:
            self.agent_in_slot[slot] = request.agent
            self.habits[slot] = self.blank_habits[0]
            return False

        habits = self.habits[slot]
        habits.num_returns += 1
        has_seat = habits.seat_number > 0 and habits.seat_number > self.num_seats_given - self.num_seats
        if not has_seat:
            self.num_seats_given += 1
            habits.seat_number = self.num_seats_given
            for pause_kind in range(NUM_PAUSE_KINDS):
                model.reset_level(FIRST_SEAT_LEVEL + self.seat_level(habits.seat_number, pause_kind))

        previous = request.previous
        share_lost = 1 - min(num_seen_blocks / max(previous.kept_blocks, 1), 1.0)
        habits.share_lost += SHARE_LOST_SMOOTHING * (share_lost - habits.share_lost)
        if previous.finished:
            # The extra hundredth keeps a gap of zero from being stored as 0, which means no gap at all.
            self.note_gap(habits, previous, math.log(1.01 + max(sent_at, previous.end) - previous.end))
        return True

    def note_gap(self, habits: np.record, previous: Request, log_gap: float) -> None:
        """Update an agent's habits with the gap that followed its previous request."""
        pause_kind = self.pause_kind(previous)
        habits.tool_calls = 0 if pause_kind == AT_END_OF_TURN else habits.tool_calls + 1
        habits.last_gap = log_gap
        habits.longest_recent_gap = max(log_gap, habits.longest_recent_gap - LONGEST_GAP_DECAY)
        output_class = self.output_class(previous, pause_kind)
        usual_gap = habits.gap_by_output[output_class]
        if usual_gap:
            habits.gap_by_output[output_class] = usual_gap + GAP_SMOOTHING * (log_gap - usual_gap)
        else:
            habits.gap_by_output[output_class] = log_gap

    def pause_kind(self, request: Request) -> int:
        """Return the kind of pause that follows a finished request."""
        return AT_END_OF_TURN if self.sees_stop and request.stop == Stop.END_TURN else IN_TOOL_LOOP

    def output_class(self, request: Request, pause_kind: int) -> int:
        """Return a number for the length of the request's answer together with the kind of pause after it."""
        size = min(log_level(request.output_tokens / 8, 1.0), NUM_OUTPUT_SIZES - 1) if self.sees_output else 0
        return size + NUM_OUTPUT_SIZES * pause_kind

    def seat_level(self, seat_number: int, pause_kind: int) -> int:
        """Return the level of the `agent` feature for a seat and a kind of pause."""
        return NUM_PAUSE_KINDS * (seat_number % self.num_seats) + pause_kind

    def write_levels(self, request: Request, num_seen_tokens: int, times_seen: int, levels: np.ndarray) -> int:
        """Write a finished request's levels into `levels`, numbered across all features. Return how many there are."""
        habits = self.habits[request.agent % len(self.habits)]
        has_returned = habits.num_returns > 0
        pause_kind = self.pause_kind(request)
        context = LEVELS_PER_CONTEXT * (pause_kind if has_returned else FIRST_REQUEST)
        input_tokens = request.input_tokens
        tool = request.tool
        # A divisor is the smallest amount that is told apart from zero.
        features = Features(
            constant=0,
            share_lost=log_level(habits.share_lost * 64, 1.0),
            new_tokens=context + log_level(max(input_tokens - num_seen_tokens, 0) / 64, 1.5),
            stop_and_kind=request.stop + 4 * min(request.kind, 15),
            gap_after_such_output=context + gap_level(habits.gap_by_output[self.output_class(request, pause_kind)]),
            output_tokens=context + log_level(request.output_tokens / 8, 2.0),
            duration=log_level(request.duration, 1.0),
            times_seen=min(log_level(float(times_seen), 1.5), 12),
            input_tokens=context + log_level(input_tokens / 512, 1.0),
            tool_calls=context + min(log_level(float(habits.tool_calls), 1.0), 6),
            last_gap=context + gap_level(habits.last_gap) if has_returned else ABSENT,
            longest_recent_gap=context + gap_level(habits.longest_recent_gap) if has_returned else ABSENT,
            tool=tool % LEVELS_PER_FEATURE if tool else ABSENT,
            agent=self.seat_level(habits.seat_number, pause_kind) if habits.seat_number else ABSENT,
        )
        num_levels = 0
        for feature in range(len(features)):
            if self.is_used[feature] and features[feature] != ABSENT:
                levels[num_levels] = feature * LEVELS_PER_FEATURE + features[feature]
                num_levels += 1
        return num_levels
