"""Compiled policies that keep records with named fields, and objects of their own classes."""

import numpy as np
import pandas as pd
import pytest
from helpers import hits_of, one_by_one

import kvsim
from kvsim.errors import PolicyError

REQUESTS = one_by_one("a a a b c a d b a e c a b")


class Tally:
    def __init__(self):
        self.records = np.zeros(64, (np.record, [("uses", np.int32), ("times", float, 2)]))
        self.total = 0

    def note(self, leaf, now):
        record = self.records[leaf.id]
        record.uses += 1
        record.times[1] = now
        self.total += 1


class Judge:
    def __init__(self, tally):
        self.tally = tally

    def worth(self, leaf):
        record = self.tally.records[leaf.id]
        return record.uses + record.times[1] / (100 * self.tally.total)

    def endless(self, leaf):
        return self.endless(leaf)


class MostUsed(kvsim.Policy):
    def __init__(self):
        self.tally = Tally()
        self.judge = Judge(self.tally)
        self.unused = pd.DataFrame()  # numba cannot compile this, but no hook uses it.

    def on_arrival(self, request):
        self.tally.note(request.leaf, request.arrival)

    def priority(self, leaf):
        return self.judge.worth(leaf)


class Endless(MostUsed):
    def priority(self, leaf):
        return self.judge.endless(leaf)


def test_a_helper_that_two_objects_share_is_one_helper():
    assert hits_of(REQUESTS, MostUsed, 2, compile=True) == hits_of(REQUESTS, MostUsed, 2) != hits_of(REQUESTS, "lru", 2)


def test_a_recursive_helper_is_refused():
    from kvsim.policy.compiler import compile_policy

    with pytest.raises(PolicyError, match="endless is recursive"):
        compile_policy(Endless())
