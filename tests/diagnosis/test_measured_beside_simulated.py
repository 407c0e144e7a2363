"""`diagnose` believes the log: it sets the measurements beside the simulation, and says what would explain a gap.

The logs come from a simulated "real" server that has a known fault, which `diagnose` is not told of.
"""

import numpy as np
import pandas as pd
import pytest
from helpers import TIMING
from scrapes import vllm_page

import kvsim
from kvsim.diagnosis.measured.figures import Figure
from kvsim.diagnosis.measured.verdicts import contradicts_limit

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SERVICE = {"timing": TIMING, "capacity": 200_000, "jobs": 1}
SERVICE_FLAGS = ("--timing", TIMING, "--capacity", 200_000, "--jobs", 1, "--duration", 600)
BROKEN_SESSIONS = {"user-0", "user-10", "user-20"}


def traffic():
    """Return 30 sessions of 20 turns. One starts every 100 s, and its pauses are of 10 to 150 s."""
    random = np.random.default_rng(0)
    sessions = [
        pd.DataFrame(
            {
                "time_s": 100 * number + random.uniform(10, 150, 20).cumsum(),
                "session_id": f"user-{number}",
                "prompt_tokens": 40_000 + 400 * np.arange(20),
                "completion_tokens": 50,
            }
        )
        for number in range(30)
    ]
    return pd.concat(sessions).sort_values("time_s", ignore_index=True)


def served_log(loses_prefix=lambda log: False, **server):
    """Return the log that a server writes. A request for which `loses_prefix` is true starts with new text."""
    log = traffic()
    rewrites = pd.Series(loses_prefix(log), log.index).groupby(log.session_id).cumsum()
    as_sent = log.assign(session_id=log.session_id + "/" + rewrites.astype(str))
    requests = kvsim.simulate(as_sent, **SERVICE | server).per_request()
    return log.assign(
        cached_tokens=requests.hit_tokens.to_numpy(),
        ttft_ms=(requests.first_token_us - requests.arrival_us).to_numpy() / 1000,
        latency_ms=(requests.finish_us - requests.arrival_us).to_numpy() / 1000,
    )


@pytest.fixture(scope="module")
def healthy():
    return served_log()


@pytest.fixture(scope="module")
def broken():
    return served_log(lambda log: log.session_id.isin(BROKEN_SESSIONS))


def diagnosed(log, **options):
    return kvsim.diagnose(log, **SERVICE | {"duration": 600} | options).findings


def figures(findings):
    return {figure["name"]: figure for figure in findings["measured"]["figures"]}


def causes(findings):
    return [explanation["cause"] for explanation in findings["measured"]["explanations"]]


def test_one_session_in_ten_has_lost_its_prefix(cli, tmp_path, broken):
    """The server has 85% hits, and a p90 TTFT of seconds. Its prompts allow 95%, at which nothing would limit it."""
    broken.to_csv(tmp_path / "log.csv", index=False)
    findings = cli.json("diagnose", tmp_path / "log.csv", *SERVICE_FLAGS)
    hits = figures(findings)["token_hit_rate"]
    ttft = figures(findings)["p90_ttft_seconds"]
    assert next(iter(findings)) == "measured"
    assert hits["measured"] == pytest.approx(broken.cached_tokens.sum() / broken.prompt_tokens.sum())
    assert (round(hits["measured"], 2), round(hits["simulated"], 2), hits["gap"]) == (0.85, 0.95, "lower")
    assert ttft["measured"] == pytest.approx(np.quantile(broken.ttft_ms, 0.9, method="inverted_cdf") / 1000)
    assert ttft["gap"] == "higher"
    assert (findings["measured"]["agrees"], findings["measured"]["withheld_verdict"]) == (False, "nothing")
    assert (findings["serving"]["limit"], findings["regime"]) == ("unexplained", "unexplained")
    assert causes(findings) == ["some_sessions"]
    assert {session["session"] for session in findings["measured"]["short_sessions"]} == BROKEN_SESSIONS

    screen = cli.output("diagnose", tmp_path / "log.csv", *SERVICE_FLAGS, "--html", tmp_path / "page.html")
    assert screen.startswith("Measured beside simulated: they disagree")
    for report in (screen, (tmp_path / "page.html").read_text()):
        report = " ".join(report.lower().split())
        assert report.index("user-10") < report.rindex("the measurements contradict the simulation")
        assert not any(claim in report for claim in ("nothing limits", "keeps up,", "no need to buy", "unconstrained"))


def test_a_healthy_server_keeps_its_verdict(healthy):
    findings = diagnosed(healthy)
    assert (findings["measured"]["agrees"], findings["serving"]["limit"]) == (True, "nothing")
    assert findings["measured"]["short_sessions"] == causes(findings) == []
    assert len(figures(findings)) == 7
    for figure in figures(findings).values():
        assert figure["measured"] == pytest.approx(figure["simulated"], rel=0.01)


@pytest.mark.parametrize(
    ("cause", "server"),
    [
        ("smaller_cache", {"capacity": 25_000}),
        ("scattered_misses", {"loses_prefix": lambda log: log.index % 3 == 0}),
        ("one_period", {"loses_prefix": lambda log: log.time_s.between(2000, 2200)}),
        ("caching_off", {"loses_prefix": lambda log: True}),
    ],
)
def test_each_way_of_losing_hits_is_told_apart(cause, server):
    findings = kvsim.diagnose(served_log(**server)).findings
    assert causes(findings) == [cause]
    assert (findings["regime"], findings["measured"]["withheld_verdict"]) == ("unexplained", "unconstrained")


def test_answers_that_are_not_reused_hide_no_lost_prefix():
    log = traffic().assign(completion_tokens=390)
    # Long first prompts would make the answers a small part of what is computed.
    log["prompt_tokens"] -= 38_400
    log["cached_tokens"] = (log.prompt_tokens - 400).where(log.duplicated("session_id"), 0)
    assert causes(diagnosed(log)) == ["answers_not_reused"]
    assert diagnosed(log, output_reuse=False)["measured"]["agrees"]

    log.loc[log.session_id.isin(BROKEN_SESSIONS), "cached_tokens"] = 0
    findings = diagnosed(log)
    assert causes(findings) == ["some_sessions", "answers_not_reused"]
    assert {session["session"] for session in findings["measured"]["short_sessions"]} == BROKEN_SESSIONS


def test_a_cache_that_was_described_too_small_is_not_called_the_limit(healthy):
    findings = diagnosed(healthy, capacity=10_000)
    assert (findings["measured"]["withheld_verdict"], causes(findings)) == ("cache", ["larger_cache"])
    assert findings["serving"]["recommended_lever"] is None


def test_a_period_is_compared_alone_and_starts_warm(healthy):
    findings = kvsim.diagnose(healthy, since="30m", until="35m").findings
    assert causes(findings) == ["warm_cache"]


def test_a_target_that_the_server_misses_is_not_said_to_be_kept(healthy):
    behind_a_gateway = healthy.assign(ttft_ms=healthy.ttft_ms + 3000, latency_ms=healthy.latency_ms + 3000)
    findings = diagnosed(behind_a_gateway, ttft=3)
    remedy = findings["serving"]["remedy"]
    assert (remedy["is_met_today"], remedy["is_missed_as_measured"]) == (False, True)
    assert (findings["serving"]["limit"], causes(findings)) == ("unexplained", ["fixed_delay"])


def test_what_was_measured_elsewhere_or_under_another_load_is_not_compared(broken):
    assert "measured" not in diagnosed(broken.assign(model="claude-opus-4-5"))
    assert "measured" not in kvsim.diagnose(broken, stagger=1).findings
    assert "measured" not in kvsim.diagnose(broken, sessions=10).findings
    assert "measured" not in kvsim.diagnose(traffic()).findings


def test_requests_that_report_nothing_count_in_neither_column(healthy):
    partly = healthy.assign(cached_tokens=healthy.cached_tokens.where(healthy.cached_tokens > 0))
    computed = figures(kvsim.diagnose(partly).findings)["computed_tokens"]
    # Of each later turn's 400 new tokens, three whole blocks are the previous answer.
    assert computed["measured"] == computed["simulated"] == 30 * 19 * (400 - 48)


def scrape_of(log, path, **server):
    path.write_text(vllm_page(log.prompt_tokens.sum(), log.cached_tokens.sum(), log.ttft_ms / 1000, **server))
    return path


def test_scrapes_check_a_log_without_measurements_and_give_the_caches_size(tmp_path, healthy, broken):
    findings = diagnosed(traffic(), capacity=None, metrics=scrape_of(healthy, tmp_path / "a.txt", blocks=150_001))
    assert (findings["measured"]["agrees"], findings["serving"]["capacity_blocks"]) == (True, 150_000)
    assert findings["measured"]["scraped"] == {"requests": 600, "is_since_start": True}

    findings = diagnosed(traffic(), metrics=scrape_of(broken, tmp_path / "b.txt", blocks=50_001, preemptions=60))
    assert findings["serving"]["limit"] == "unexplained"
    assert figures(findings)["p90_ttft_seconds"]["measured_range"] == [1, 2.5]
    assert figures(findings)["preemptions_per_1000_requests"]["measured"] == 100
    assert causes(findings) == ["cache_size", "preemptions"]


def test_two_scrapes_on_the_command_line_are_never_overwritten(cli, tmp_path, broken):
    traffic().to_csv(tmp_path / "log.csv", index=False)
    earlier = scrape_of(broken[:100], tmp_path / "earlier.txt", blocks=150_001)
    later = scrape_of(broken, tmp_path / "later.txt", blocks=150_001)
    command = ("diagnose", tmp_path / "log.csv", "--metrics", earlier, "--metrics", later)
    assert "The scrapes cover the 500 requests between them." in cli.output(*command)
    assert "Give it to `kvsim diagnose` with --metrics" in cli.error(*command[:-2], later)
    assert "would be lost" in cli.error(*command, "--html", later)


@pytest.mark.parametrize(
    ("gaps", "contradicted"),
    [
        ({"computed_tokens": "higher"}, {"nothing", "prefill", "decode"}),
        ({"computed_tokens": "lower"}, {"cache", "routing", "prefill"}),
        ({"p90_ttft_seconds": "higher"}, {"nothing", "decode"}),
        ({"p90_latency_seconds": "higher"}, {"nothing"}),
        ({"p90_ttft_seconds": "lower"}, {"cache", "routing", "prefill", "decode"}),
        ({"p90_ttft_seconds": "lower", "computed_tokens": "none"}, {"prefill", "decode"}),
    ],
)
def test_which_verdicts_a_gap_contradicts(gaps, contradicted):
    values = {"higher": 9, "lower": 1, "none": 3}
    rows = [Figure(name=name, source="log", measured=values[gap], simulated=3, gap=gap) for name, gap in gaps.items()]
    limits = ("nothing", "cache", "routing", "prefill", "decode")
    assert {limit for limit in limits if contradicts_limit(rows, limit)} == contradicted
