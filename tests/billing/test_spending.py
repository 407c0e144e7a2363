"""Where a bill's money went: by kind of token, session, model, context length and source."""

import pytest
from fixtures import claude_code, codex
from helpers import sample, write_lines

import kvsim

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
COLUMNS = "session", "model", "prompt_tokens", "cached_tokens", "cache_write_tokens", "output_tokens"
CHARGES = ["read_dollars", "written_dollars", "uncached_dollars", "output_dollars"]


def table_of(tmp_path, *calls):
    rows = [{"time_s": time, **dict(zip(COLUMNS, call, strict=True))} for time, call in enumerate(calls)]
    return write_lines(tmp_path / "log.jsonl", rows)


def test_a_breakdown_worked_by_hand(tmp_path):
    bill = kvsim.bill(
        table_of(
            tmp_path,
            ("reads a lot", "claude-haiku-4-5", 100_000, 0, 100_000, 0),
            ("reads a lot", "claude-haiku-4-5-20251001", 101_000, 100_000, 0, 1000),
            ("writes a lot", "claude-opus-5", 2000, 0, 0, 10_000),
        )
    )
    assert bill.spending()[CHARGES].iloc[0].tolist() == pytest.approx([0.01, 0.125, 0.011, 0.255])
    for table, names in (
        (bill.by_session(), ["writes a lot", "reads a lot"]),
        (bill.by_model(), ["claude-opus-5", "claude-haiku-4-5"]),
    ):
        assert table["name"].tolist() == names
        assert table["total_dollars"].tolist() == pytest.approx([0.26, 0.141])
    contexts = bill.by_context()
    assert contexts["over_tokens"].tolist() == [0, 50_000, 100_000]
    assert contexts["total_dollars"].tolist() == pytest.approx([0.26, 0.125, 0.016])
    assert bill.by_source().empty


def test_output_pays_the_price_of_a_long_prompt_and_follows_a_given_input_price(tmp_path):
    log = table_of(tmp_path, ("a", "gpt-6.2-sol", 300_000, 0, 0, 1000))
    assert kvsim.bill(log).spending()["output_dollars"].item() == pytest.approx(0.015)
    assert kvsim.bill(log, input_price=1).spending()["output_dollars"].item() == pytest.approx(0.0075)


def test_a_model_without_a_price_does_not_hide_what_the_others_cost(cli, tmp_path):
    log = table_of(tmp_path, ("a", "claude-opus-5", 3000, 0, 0, 1000), ("b", "claude-new", 1000, 0, 0, 1000))
    assert kvsim.bill(log).spending()[["spent_dollars", "output_dollars", "total_dollars"]].isna().all(axis=None)
    (row,) = (line for line in cli.output("bill", log).splitlines() if line.startswith("claude-opus-5 "))
    assert row.endswith("$0.04")


def test_each_source_is_billed_as_if_it_were_alone(cli, tmp_path):
    logs = [write_lines(tmp_path / f"{make.__name__}.jsonl", make()) for make in (claude_code, codex)]
    by_source = kvsim.bill(logs, input_price=1e4).by_source()
    assert by_source["source"].tolist() == ["claude-code", "codex"]
    alone = [kvsim.bill(log, input_price=1e4)["spent_dollars"][0] for log in logs]
    assert by_source["spent_dollars"].tolist() == pytest.approx(alone)
    assert cli.output("bill", *logs).startswith("source ")


def test_the_sample_logs_pay_mostly_for_reading_long_contexts(cli):
    bill = kvsim.bill(sample("claude-code-logs"))
    spending = bill.spending().iloc[0]
    assert (round(spending["read_dollars"], 2), round(spending["spent_dollars"], 2)) == (21.73, 31.65)
    for table in (bill.by_session(), bill.by_model(), bill.by_context()):
        assert table[CHARGES].sum().tolist() == pytest.approx(spending[CHARGES].tolist())
    printed = " ".join(cli.output("bill", sample("claude-code-logs")).split())
    assert "$13.85 is in contexts over 100,000 tokens" in printed
