"""What a log says was spent, the causes of its misses, and what other plans would have cost."""

import pytest
from fixtures import claude_lines
from helpers import sample, write_lines

import kvsim

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def claude_call(time, uncached, read, short=0, long=0, model="claude-x"):
    lines = claude_lines("a", time, 100, 0)
    usage = {"input_tokens": uncached, "cache_read_input_tokens": read, "cache_creation_input_tokens": short + long}
    usage["cache_creation"] = {"ephemeral_5m_input_tokens": short, "ephemeral_1h_input_tokens": long}
    for line in lines:
        if line["type"] == "assistant":
            line["message"] |= {"model": model, "usage": usage | {"output_tokens": 1}}
    return lines


def log_of(tmp_path, *calls):
    return write_lines(tmp_path / "log.jsonl", [line for call in calls for line in call])


def test_spending_follows_the_logs_own_split_also_once_converted(cli, tmp_path):
    log = log_of(tmp_path, claude_call(0, 10, 0, short=400, long=1200), claude_call(20, 7, 1600, short=800))
    cli.output("convert", log, "-o", tmp_path / "log.parquet")
    for path in (log, tmp_path / "log.parquet"):
        (bill,) = cli.json("bill", path, "--input-price", 5)["bills"]
        assert bill["spent_dollars"] == pytest.approx((17 + 1200 * 1.25 + 1200 * 2 + 160) * 5e-6)
        assert [bill[f"{part}_tokens"] for part in ("read", "written", "uncached")] == [1600, 2400, 17]
    saved = {row["change"]: row["saved_cost"] for row in bill["changes"]}
    assert saved == pytest.approx({"anthropic-5m": 900, "anthropic-1h": -900, "no caching": 60})
    assert cli.output("bill", log, "--input-price", 5000).startswith("The log says that $20.3")


def test_each_miss_gets_its_cause(tmp_path):
    compaction = claude_lines("a", 1050, 100, 0)[0] | {"type": "system", "subtype": "compact_boundary"}
    log = log_of(
        tmp_path,
        claude_call(0, 0, 0, short=1600),
        claude_call(1000, 0, 0, short=3200),  # 1,600 had expired
        claude_call(1010, 320, 2880, short=160),  # 320 are lost for no known reason, and 320 are left uncached
        claude_call(1020, 0, 3040, short=320),
        claude_call(1030, 0, 1600, short=640),  # it shrank
        [compaction],
        claude_call(1060, 0, 160, short=800),
        claude_call(1070, 0, 0, short=1120, model="claude-y"),
        claude_call(1080, 0, 480, short=800, model="claude-y"),  # it reads less than any whole prompt
    )
    assert dict(kvsim.bill(log).misses()[["cause", "tokens"]].values) == {
        "new": 1600 + 1600 + 160 + 160 + 160,
        "expiry": 1600,
        "unexplained": 320,
        "never_written": 320,
        "changed_prefix": 640,
        "compaction": 800,
        "changed_model": 960,
        "changed_speed": 0,
        "edited_history": 640,
    }


def test_a_log_that_never_cached_is_told_what_caching_saves(tmp_path):
    table = kvsim.bill(log_of(tmp_path, claude_call(0, 1600, 0), claude_call(9, 1600, 0)), input_price=1e6)
    assert table["spent_dollars"].tolist() == [3200] * 3
    assert table["saved_dollars"].tolist() == pytest.approx([3200 - 2160, 3200 - 3360, 0])


def test_earlier_openai_models_may_keep_a_prompt_for_a_day(cli, tmp_path):
    calls = [(0, 0), (7200, 0), (7200 + 90_000, 0), (7210 + 90_000, "")]
    rows = [{"time_s": at, "session": "a", "prompt_tokens": 1600, "cached_tokens": hit} for at, hit in calls]
    (bill,) = cli.json("bill", write_lines(tmp_path / "log.jsonl", [row | {"model": "gpt-5"} for row in rows]))["bills"]
    assert (bill["reported_requests"], bill["spent_cost"], bill["spent_dollars"]) == (3, 4800, 0.006)
    assert (bill["cheapest"], bill["changes"][1]["saved_cost"]) == ("openai-earlier-24h", pytest.approx(1440))


def test_a_log_with_no_hits_has_no_spending(cli):
    assert "what was spent is unknown" in " ".join(cli.output("bill", "--sessions", 2).split())
    table = kvsim.bill("synthetic:sessions=2")
    assert table["cost"].notna().all() and table["spent_cost"].isna().all() and table.misses().empty


@pytest.mark.parametrize("name", ["claude-code-logs", "codex-logs", "pi.jsonl", "tracelab.jsonl", "litellm"])
def test_causes_sum_to_what_the_provider_computed(name):
    trace = kvsim.load(sample(name))
    misses, reported = kvsim.bill(trace).misses()["tokens"], trace.reported_hit_tokens >= 0
    assert misses.min() >= 0
    assert misses.sum() == (trace.input_tokens - trace.reported_hit_tokens)[reported].sum()


def test_a_bill_worked_by_hand(cli, tmp_path):
    # The second call starts 300.5 s after the first started, though only 299.5 s after it ended.
    calls = [("a", 0, 1600, 0), ("a", 300.5, 3200, 1600), ("a", 310, 4800, 3200)]
    path = write_lines(tmp_path / "log.jsonl", [line for call in calls for line in claude_lines(*call)])
    (bill,) = cli.json("bill", path, "--input-price", 5)["bills"]
    short, long = bill["plans"]
    assert (short["cost"], short["expiry_cost"]) == pytest.approx((6400 * 1.25 + 320, 1600 * 1.15))
    assert (long["cost"], long["expiry_cost"], long["dollars"]) == pytest.approx((4800 * 2 + 480, 0, 0.0504))
    assert (bill["cheapest"], bill["reported_token_hit_rate"], bill["replayed_token_hit_rate"]) == (
        "anthropic-5m",
        0.5,
        0.5,
    )

    (tmp_path / "prices.toml").write_text("as_of = 2027-01-01\n[plans.anthropic-1h]\nwrite = 1.3\n")
    (bill,) = cli.json("diagnose", path, "--prices", tmp_path / "prices.toml")["bills"]
    assert (bill["cheapest"], bill["prices_as_of"]) == ("anthropic-1h", "2027-01-01")
    (tmp_path / "prices.toml").write_text("[plans.anthropic-1h]\nwrit = 1.3\n")
    assert "writ" in cli.error("bill", path, "--prices", tmp_path / "prices.toml")


def test_a_read_extends_a_long_lifetime_and_does_not_restart_it(cli, tmp_path):
    hours = [0, 11.9, 12.3, 13]
    rows = [{"time_s": hour * 3600, "session": "a", "prompt_tokens": 160, "model": "gpt-5.6"} for hour in hours]
    (bill,) = cli.json("bill", write_lines(tmp_path / "log.jsonl", rows))["bills"]
    assert {plan["plan"]: plan["token_hit_rate"] for plan in bill["plans"]} == {"openai-30m": 0.25, "openai-12h": 0.5}


@pytest.mark.parametrize("name", ["claude-code-logs", "codex-logs"])
def test_real_logs_agree_with_their_own_hits_within_two_points(cli, name):
    (bill,) = cli.json("diagnose", sample(name))["bills"]
    assert abs(bill["replayed_token_hit_rate"] - bill["reported_token_hit_rate"]) < 0.02


def table_of(tmp_path, *calls):
    names = "model", "prompt_tokens", "cached_tokens", "cache_write_tokens"
    rows = [{"time_s": at, "session": "a", **dict(zip(names, call, strict=True))} for at, call in enumerate(calls)]
    return write_lines(tmp_path / "log.jsonl", rows)


@pytest.mark.parametrize(
    ("model", "prompt", "cost", "price"),
    [
        ("claude-fable-5-2", 10_000, 250, 8),
        ("global.anthropic.claude-opus-5-5-20261101-v1:0", 10_000, 500, 4),
        ("us.anthropic.claude-opus-5-5-20261101-v1:0", 10_000, 550, 4),
        ("claude-opus-5", 10_000, 1000, 5),
        ("azure/gpt-4o-2024-08-06", 10_000, 5000, 2.5),
        ("gpt-6.2-sol", 272_000, 13_600, 2),
        ("gpt-6.2-sol", 300_000, 30_000, 2),
        ("gemini-3.1-pro-preview", 250_000, 50_000, 2),
        ("zai/GLM-5.2", 10_000, 1860, 1.4),
    ],
)
def test_a_read_costs_what_its_model_and_length_say(cli, tmp_path, model, prompt, cost, price):
    (bill,) = cli.json("bill", table_of(tmp_path, (model, prompt, prompt, 0)))["bills"]
    assert (bill["spent_cost"], bill["spent_dollars"]) == pytest.approx((cost, cost * price / 1e6))


def test_each_model_pays_its_own_price_and_only_a_listed_name_is_converted(cli, tmp_path):
    log = table_of(tmp_path, ("claude-opus-5-5@20261101", 2000, 0, 2000), ("acme/claude-haiku-4-5", 1000, 0, 0))
    cli.output("convert", log, "-o", tmp_path / "log.parquet")
    assert b"acme" not in (tmp_path / "log.parquet").read_bytes()
    for path in (log, tmp_path / "log.parquet"):
        assert cli.json("bill", path)["bills"][0]["spent_dollars"] == pytest.approx((2500 * 4 + 1000 * 1) / 1e6)


def test_an_unlisted_model_is_named_as_a_gap_that_a_file_fills(cli, tmp_path):
    log = table_of(tmp_path, ("claude-opus-5-9", 1000, 1000, 0))
    assert "1 requests name no model on the price list" in " ".join(cli.output("bill", log).split())
    (prices := tmp_path / "prices.toml").write_text("[models.claude-opus-5-9]\ninput = 3\noutput = 9\nread = 0.02\n")
    assert kvsim.bill(log, prices=prices)["spent_dollars"][0] == pytest.approx(60e-6)
    prices.write_text(prices.read_text() + "[plans.anthropic-5m]\nread = 0.5\n")
    assert kvsim.bill(log, prices=prices)["spent_cost"][0] == 500
