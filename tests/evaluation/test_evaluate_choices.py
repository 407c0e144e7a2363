"""`evaluate` on several candidates, by other measures, and on what may know the future."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import TIMING

import kvsim
from kvsim.analysis.intervals import drawn_p99
from kvsim.trace.trace import Starts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SMALL = "synthetic:sessions=24,requests=30,requests_spread=0.6"
ENGINE = {"timing": TIMING, "agents": 6, "duration": 900}
TIMES = ["replay_seconds", "prepare_seconds", "policy_microseconds_per_request"]


def test_each_of_several_gets_what_it_would_get_alone(agents):
    several = kvsim.evaluate(
        {"frequent": "lfu", "same": lambda leaf: leaf.last_used}, agents, 6000, compile=False, no_rivals=True
    )
    alone = kvsim.evaluate({"frequent": "lfu"}, agents, 6000, compile=False, no_rivals=True)
    assert several.verdicts == {"frequent": "worse", "same": "not distinguishable"}
    assert several.verdict == "mixed"
    assert several.results.drop(columns=TIMES)[:1].equals(alone.results.drop(columns=TIMES))
    assert [text.get_text() for text in several.plot().legends[0].texts] == ["belady", "lru", "frequent", "same"]


def test_one_that_is_worse_can_fail_a_build_and_a_comma_may_be_in_a_name(cli, tmp_path):
    small = SMALL, "--stagger", 20, "--capacity", 6000, "--no-plot", "--fail-on-worse", "--no-compile", "--no-rivals"
    result = cli("evaluate", "lru,lfu", *small)
    assert result.exit_code == 1 and "lfu is worse than lru" in result.stdout
    (tmp_path / "a,b.py").write_text("def priority(leaf):\n    return 0\n")
    assert "LRU in disguise" in cli.output("evaluate", tmp_path / "a,b.py", *small)


@pytest.mark.parametrize("own_clock", [False, True])
@pytest.mark.parametrize("measure", ["hit-rate", "computed-tokens", "p99-computed-tokens"])
def test_the_verdict_goes_by_the_chosen_measure(agents, measure, own_clock):
    trace = replace(agents, starts=Starts()) if own_clock else agents
    column = "block_hit_rate" if measure == "hit-rate" else measure.replace("-", "_")
    (row,) = kvsim.evaluate(
        "lru", trace, 6000, baseline="lfu", measure=measure, compile=False, no_rivals=True
    ).to_dict()["results"]
    own, baseline = kvsim.run(trace, "lru,lfu", 6000)[column]
    assert (row["value"], row["baseline_value"], row["ratio"]) == (own, baseline, own / baseline)
    assert row["ratio_low"] < row["ratio"] < row["ratio_high"]
    # LFU loses on the whole, but it spares the longest contexts.
    leaning = "worse" if measure == "p99-computed-tokens" else "better"
    assert row["verdict"] == ("not distinguishable" if row["ratio_low"] <= 1 <= row["ratio_high"] else leaning)
    assert row[f"share_of_draws_{leaning}"] > 0.5


def test_a_drawn_percentile_is_that_of_the_drawn_requests():
    random = np.random.default_rng(0)
    blocks, weights = [random.integers(0, 5000, size) for size in (90, 91, 200)], random.multinomial(3, [1 / 3] * 3, 30)
    drawn = (np.concatenate([np.tile(*pair) for pair in zip(blocks, row, strict=True)]) for row in weights)
    assert drawn_p99(blocks, weights).tolist() == [np.quantile(each, 0.99, method="inverted_cdf") for each in drawn]


def test_oracle_hints_never_give_a_plain_win(cli):
    replayed = "trust-hint", SMALL, "--stagger", 20, "--capacity", 6000, "--hints", "oracle:sigma=0"
    replayed += "--no-compile", "--no-rivals"
    document, printed = cli.json("evaluate", *replayed), cli.output("evaluate", *replayed, "--no-plot")
    assert {document["verdict"], document["results"][0]["verdict"]} == {"better with oracle hints"}
    assert printed.startswith("With oracle hints") and "is better than" not in printed
    trace = kvsim.load(SMALL, hints="oracle")
    served = kvsim.evaluate("sticky", trace, 20_000, measure="hit-rate", replicas=4, **ENGINE)
    assert {served.verdict, served.to_dict()["results"][0]["verdict"]} == {"better with oracle hints"}


SIDE_FILE = """
import numpy as np
import kvsim

class Reads(kvsim.Policy):
    def __init__(self):
        self.waits = np.load({path!r})

    def priority(self, leaf):
        return -leaf.last_used - self.waits[leaf.last.index {wrap}]
"""


@pytest.mark.parametrize("compile", [False, True])
def test_a_policy_that_reads_a_side_file_does_not_pass(agents, tmp_path, compile):
    future, policy = tmp_path / "future.npy", tmp_path / "reads.py"
    np.save(future, np.nan_to_num(agents.waits, nan=1e9))
    policy.write_text(SIDE_FILE.format(path=str(future), wrap="% len(self.waits)"))
    evaluation = kvsim.evaluate(policy, agents, 6000, baseline="lfu", compile=compile, jobs=2, no_rivals=True)
    assert evaluation.verdict == "better with a side file"
    assert evaluation.checks[1]["passed"] is None and str(future) in evaluation.checks[1]["detail"]


def test_a_side_file_that_fits_only_this_trace_is_named_when_a_draw_fails(agents, tmp_path):
    np.save(tmp_path / "future.npy", agents.input_tokens)
    # The index is out of range unless the request is the one that the file has in that place.
    lookup = "+ 10**9 * int(self.waits[leaf.last.index] != leaf.last.input_tokens)"
    (tmp_path / "reads.py").write_text(SIDE_FILE.format(path=str(tmp_path / "future.npy"), wrap=lookup))
    with pytest.raises(kvsim.KvsimError, match=r"future\.npy fits only this trace"):
        kvsim.evaluate(tmp_path / "reads.py", agents, 6000, no_rivals=True)


def test_imports_and_logs_are_no_side_files_but_own_columns_are_named(agents, tmp_path):
    (tmp_path / "logs.py").write_text(
        f"import importlib, colorsys\nimportlib.reload(colorsys)\nopen({str(tmp_path / 'log')!r}, 'a').close()\n"
        "def priority(leaf):\n    return 0\n"
    )
    trace = agents.with_columns(hint=agents.waits, rank=agents.waits)
    with pytest.warns(UserWarning, match="hints, column rank"):
        evaluation = kvsim.evaluate(tmp_path / "logs.py", trace, 6000, no_rivals=True)
    assert evaluation.checks[1]["passed"]
    assert "hints, column rank" in evaluation.to_dict()["unchecked"]
