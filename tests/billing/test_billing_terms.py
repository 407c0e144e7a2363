"""Service tiers, regions, one-hour writes and other makers' models: from each kind of log to the bill."""

import pytest
from fixtures import EPOCH, date, otlp, pi_header
from helpers import write_lines

import kvsim
from kvsim.launch.service import Api
from kvsim.serving.as_service import client_apis

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ITERATION = {"input_tokens": 500, "cache_creation_input_tokens": 0}


@pytest.fixture
def bill_of(tmp_path):
    """Returns the only bill of a log with these lines."""

    def bill_of(lines, **options):
        (bill,) = kvsim.bill(write_lines(tmp_path / "log.jsonl", lines), cache=False, **options).attrs["bills"]
        return bill

    return bill_of


def claude_answer(time, model, uncached, read, written, **more_usage):
    usage = {"input_tokens": uncached, "cache_read_input_tokens": read, "cache_creation_input_tokens": written}
    message = {"id": f"m{time}", "model": model, "stop_reason": "end_turn", "content": []}
    message["usage"] = {**usage, "output_tokens": 50, **more_usage}
    return {"type": "assistant", "sessionId": "s", "uuid": f"a{time}", "timestamp": date(time), "message": message}


def codex_line(time, kind, **payload):
    return {"timestamp": date(time), "type": kind, "payload": payload}


def codex_settings(time, **settings):
    return codex_line(time, "event_msg", type="thread_settings_applied", thread_settings=settings)


def codex_count(time, prompt, read):
    usage = {"input_tokens": prompt, "cached_input_tokens": read, "output_tokens": 10}
    return codex_line(time, "event_msg", type="token_count", info={"last_token_usage": usage})


def test_fast_mode_doubles_input_and_output_also_once_converted(cli, tmp_path):
    calls = [(0, 1000, 0, 20_000), (60, 1000, 20_000, 4000)]
    lines = [claude_answer(time, "claude-opus-5-5", *counts, speed="fast") for time, *counts in calls]
    log = write_lines(tmp_path / "log.jsonl", lines)
    cli.output("convert", log, "-o", tmp_path / "log.parquet")
    for path in (log, tmp_path / "log.parquet"):
        (bill,) = cli.json("bill", path)["bills"]
        assert (bill["spent_dollars"], bill["output_dollars"]) == pytest.approx((0.264, 100 * 40e-6))
    assert "2 requests used fast mode, at 2 times the price" in " ".join(cli.output("bill", log).split())


def test_us_only_inference_adds_a_tenth(bill_of):
    calls = [(0, 2000, 0, 40_000), (60, 1000, 40_000, 8000)]
    lines = [claude_answer(time, "claude-sonnet-4-6", *counts, inference_geo="us") for time, *counts in calls]
    assert bill_of(lines)["spent_dollars"] == pytest.approx(0.2211)


@pytest.mark.parametrize(
    ("model", "usage", "multiplier"),
    [
        ("claude-opus-5-5", {"speed": "standard", "service_tier": "standard", "inference_geo": "not_available"}, 1),
        ("claude-opus-5-5", {"speed": None, "inference_geo": "global"}, 1),
        ("claude-opus-5-5", {"speed": "fast", "service_tier": "standard", "inference_geo": "US"}, 2.2),
        ("claude-opus-5-5", {"service_tier": "batch"}, 0.5),
        ("claude-opus-5-5", {"speed": "fast", "iterations": 2 * [ITERATION]}, 2),
        ("global.anthropic.claude-opus-5-5", {}, 1),
        ("eu.anthropic.claude-opus-5-5-v1:0", {}, 1.1),
        ("us.anthropic.claude-opus-5-5", {"inference_geo": "us"}, 1.1),
        ("us-gov.anthropic.claude-opus-5-5", {}, 1.2),
    ],
)
def test_multipliers_stack_but_a_region_counts_once(bill_of, model, usage, multiplier):
    bill = bill_of([claude_answer(0, model, 1000, 0, 0, **usage)])
    assert bill["spent_dollars"] == pytest.approx(0.004 * multiplier)


def test_a_tier_without_a_price_is_named_as_a_gap_that_a_file_fills(cli, tmp_path):
    log = write_lines(tmp_path / "log.jsonl", [claude_answer(0, "claude-opus-4-6", 1000, 0, 0, speed="fast")])
    warning = "The bill may be wrong: 1 request used fast mode with no listed price"
    assert " ".join(cli.output("bill", log).split()).startswith(warning)
    assert warning in " ".join(cli.output("diagnose", log).split())
    for command in ("bill", "diagnose"):
        assert any(line.startswith(warning) for line in cli.json(command, log)["meta"]["warnings"])
    with pytest.warns(UserWarning, match=warning):
        kvsim.bill(log)
    prices = tmp_path / "prices.toml"
    prices.write_text("multipliers.fast.claude-opus-4-6 = 6")
    assert kvsim.bill(log, prices=prices)["spent_dollars"][0] == pytest.approx(0.03)
    assert "may be wrong" not in str(cli.json("bill", log, "--prices", prices))
    for misspelled in ("quick.claude-opus-4-6", "fast.opus"):
        prices.write_text(f"multipliers.{misspelled} = 6")
        assert f"multipliers.{misspelled.split('.')[0]}:" in cli.error("bill", log, "--prices", prices)


def test_codex_pays_for_the_tier_of_its_latest_settings(bill_of):
    lines = [
        codex_line(0, "session_meta", id="thread"),
        codex_line(0, "turn_context", model="gpt-5.4"),
        codex_settings(0, service_tier="default"),
        codex_count(6, 20_000, 0),
        codex_settings(30, service_tier="priority"),
        codex_count(36, 24_000, 20_000),
    ]
    assert bill_of(lines)["spent_dollars"] == pytest.approx(0.08)
    lines += [codex_settings(40, model="gpt-5.4"), codex_count(46, 28_000, 24_000)]
    lines += [codex_settings(50, service_tier="flex"), codex_count(56, 32_000, 28_000)]
    assert bill_of(lines)["spent_dollars"] == pytest.approx(0.08 + 6400 * 2.5e-6 + 6800 * 1.25e-6)


def test_a_fork_keeps_the_tier_of_the_history_that_it_copied(bill_of):
    def history(time):
        model = codex_line(time, "turn_context", model="gpt-5.4")
        return [model, codex_settings(time, service_tier="fast"), codex_count(time + 0.1, 1000, 0)]

    lines = [codex_line(0, "session_meta", id="parent"), *history(0)]
    lines += [codex_line(60, "session_meta", id="fork", forked_from_id="parent"), *history(60)]
    bill = bill_of([*lines, codex_count(70, 2000, 1000)])
    assert bill["multipliers"] == [{"option": "priority", "multiplier": 2, "requests": 2}]


def test_tables_and_spans_carry_their_tier(bill_of):
    row = {"time_s": 0, "session": "a", "model": "gpt-5.5", "prompt_tokens": 1000, "cached_tokens": 0}
    assert bill_of([row | {"service_tier": "priority"}])["spent_cost"] == 2500
    assert bill_of([row | {"model": "claude-opus-5", "service_tier": "fast"}])["multipliers"][0]["option"] == "fast"
    assert bill_of([row | {"model": "claude-opus-5", "inference_geo": "us"}])["multipliers"][0]["option"] == "us"
    attributes = {
        "gen_ai.request.model": "gpt-5.5",
        "gen_ai.usage.input_tokens": 1000,
        "gen_ai.usage.cache_read.input_tokens": 0,
        "openai.request.service_tier": "priority",
        "openai.response.service_tier": "flex",
    }
    assert bill_of(otlp([("trace", "span", "", 0, attributes)]))["spent_cost"] == 500


def test_a_request_log_pays_for_the_tier_that_was_given(bill_of):
    line = {"timestamp": EPOCH, "model": "gpt-5.5", "service_tier": "priority"}
    line["messages"] = [{"role": "user", "content": "word " * 800}]
    response = {"usage": {"prompt_tokens": 1000, "prompt_tokens_details": {"cached_tokens": 0}}}
    assert bill_of([line | {"response": response}])["spent_cost"] == 2500
    assert bill_of([line | {"response": response | {"service_tier": "default"}}])["spent_cost"] == 1000


def test_one_hour_writes_cost_twice_in_pi_and_litellm(bill_of):
    def pi_answer(time, read, written):
        usage = {"input": 0, "output": 50, "cacheRead": read, "cacheWrite": written, "cacheWrite1h": written}
        message = {"role": "assistant", "model": "claude-sonnet-4-6", "usage": usage}
        return {"type": "message", "timestamp": date(time), "message": message}

    lines = [pi_header("s"), pi_answer(0, 0, 40_000), pi_answer(1200, 40_000, 8000)]
    assert bill_of(lines)["spent_dollars"] == pytest.approx(0.3)

    details = {"cached_tokens": 0, "cache_creation_tokens": 1000}
    details["cache_creation_token_details"] = {"ephemeral_1h_input_tokens": 600}
    line = {"startTime": EPOCH, "model": "claude-sonnet-4-6", "messages": [{"role": "user", "content": "word " * 800}]}
    line["response"] = {"usage": {"prompt_tokens": 1000, "prompt_tokens_details": details}}
    assert bill_of([line])["spent_cost"] == 600 * 2 + 400 * 1.25


@pytest.mark.parametrize(
    ("model", "provider", "plans"),
    [
        ("glm-5.2", "other", ["automatic"]),
        ("a-model-of-our-own", "other", ["automatic"]),
        ("gpt-oss-120b", "other", ["automatic"]),
        ("gpt-5.6", "openai", ["openai-30m", "openai-12h"]),
        ("claude-opus-5", "anthropic", ["anthropic-5m", "anthropic-1h"]),
    ],
)
def test_an_agent_is_offered_the_plans_of_its_models_maker(cli, tmp_path, model, provider, plans):
    claude_code = [claude_answer(0, model, 20_000, 0, 0), claude_answer(900, model, 24_000, 0, 0)]
    codex = [codex_line(0, "turn_context", model=model), codex_count(6, 20_000, 0), codex_count(900, 24_000, 0)]
    for lines, api in ((claude_code, Api.MESSAGES), (codex, Api.RESPONSES)):
        log = write_lines(tmp_path / f"{api.name}.jsonl", lines)
        cli.output("convert", log, "-o", log.with_suffix(".parquet"))
        for path in (log, log.with_suffix(".parquet")):
            (bill,) = cli.json("bill", path)["bills"]
            assert (bill["provider"], [plan["plan"] for plan in bill["plans"]]) == (provider, plans)
            assert client_apis(kvsim.load(path)) == {api}


def test_a_loss_on_turning_fast_mode_on_is_put_down_to_that(bill_of):
    lines = [
        claude_answer(0, "claude-opus-5", 0, 0, 3200),
        claude_answer(10, "claude-opus-5", 0, 1600, 3200, speed="fast"),
    ]
    misses = {miss["cause"]: miss["tokens"] for miss in bill_of(lines)["misses"] if miss["tokens"]}
    assert misses == {"new": 4800, "changed_speed": 1600}


@pytest.mark.parametrize(
    ("lifetime", "gaps", "advice", "too_dear"),
    [
        # In prompts at the base price, 1 h costs 4.3 against 6.25 here, and 4.1 against 3.75 in the next case.
        ("5m", [1000, 2000, 3000, 20_000], [(3600, 4800)], []),
        ("5m", [1000, 20_000], [], [3600]),
        # 1 h costs 2.1 against 2.5, but no caching costs 2.
        ("5m", [1000], [], [3600]),
        ("5m", [20_000], [], [3600]),
        ("1h", [20_000], [], []),
    ],
)
def test_diagnose_advises_only_a_lifetime_that_is_sold_and_pays(cli, tmp_path, lifetime, gaps, advice, too_dear):
    writes = {f"ephemeral_{lifetime}_input_tokens": 1600}
    lines = [claude_answer(time, "claude-opus-5", 0, 0, 1600, cache_creation=writes) for time in (0, *gaps)]
    # Each request arrives at the user's line before it.
    lines += [
        {"type": "user", "sessionId": "s", "uuid": f"u{time}", "timestamp": date(time - 1)} for time in (0, *gaps)
    ]
    log = write_lines(tmp_path / "log.jsonl", lines)
    document = cli.json("diagnose", log)
    assert document["causes"]["expired"] == 1600 * len(gaps)
    assert [(lever["setting"], lever["saved_tokens"]) for lever in document["levers"]] == advice
    assert (document["bills"][0]["cheapest"] == "anthropic-1h") == bool(advice)
    assert document["ttls_not_worth_buying"] == too_dear
    assert ("sells a TTL of 1 h, but it is not advised" in cli.output("diagnose", log)) == bool(too_dear)


def test_langfuse_has_the_tier_among_the_parameters(bill_of):
    line = {"id": "g", "traceId": "t", "type": "GENERATION", "startTime": date(0), "model": "gpt-5.5"}
    line |= {"usageDetails": {"input": 1000, "output": 5}, "modelParameters": {"service_tier": "flex"}}
    assert bill_of([line])["spent_cost"] == 500
