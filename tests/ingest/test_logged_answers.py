"""Where a log has an answer's own tokens or text, those decide how much of it the next prompt can hit."""

import random

import pytest
from helpers import TIMING, write_lines

import kvsim

BLOCK = 16
DRAW = random.Random(0)
PROMPT, ANSWER, OTHER, QUESTION = (DRAW.choices(range(4096), k=count) for count in (101, 200, 200, 250))
# What the next prompt has where the answer would be, and how many of the answer's tokens it can thus hit.
REPEATS = {
    "whole": (ANSWER + QUESTION, 199),
    "replaced": (OTHER + QUESTION, 0),
    "edited": (ANSWER[:120] + OTHER[120:] + QUESTION, 120),
    "cut short": (ANSWER[:120] + QUESTION[:5], 120),
}


def text_of(ids):
    """Return a text with four bytes for each id, which kvsim counts as one token."""
    return "".join(f"x{token:03x}" for token in ids)


def vllm_log(repeat):
    def line(second, message):
        return {"asctime": f"2026-03-02 10:00:{second:02},000", "name": "vllm.logger", "message": message}

    for name, second, prompt in (("a", 0, PROMPT), ("b", 30, PROMPT + repeat)):
        yield line(second, f"Request {name} details: prompt: None, prompt_token_ids: {prompt}, prompt_embeds: None.")
        yield line(second, f"Received request {name}: params: SamplingParams(n=1), lora_request: None.")
        for part in (ANSWER[:50], ANSWER[50:]):
            yield line(second + 9, f"Generated response {name} (streaming delta) details: output_token_ids: {part}")


def sglang_log(repeat, prompt_field="input_ids", answer_field="output_ids", written=list):
    for name, second, prompt in (("a", 0, PROMPT), ("b", 30, PROMPT + repeat)):
        request = {"rid": name, "obj": {prompt_field: written(prompt)}}
        counts = {"prompt_tokens": len(prompt), "completion_tokens": len(ANSWER), "e2e_latency": 9}
        output = {answer_field: written(ANSWER), "meta_info": counts}
        yield {"timestamp": f"2026-03-02T10:00:{second:02}", "event": "request.received", **request}
        yield {"timestamp": f"2026-03-02T10:00:{second + 9:02}", "event": "request.finished", **request, "out": output}


def sglang_text_log(repeat):
    return sglang_log(repeat, "text", "text", text_of)


def lmcache_log(repeat):
    # With its separator, the first prompt has as many tokens as in the other logs.
    first = text_of(PROMPT)[:-2]
    for second, prompt in ((0, first), (30, f"{first}\n\n{text_of(repeat)}")):
        yield {
            "timestamp": (1_800_000_000 + second) * 10**6,
            "input": prompt,
            "output": text_of(ANSWER),
            "session_id": "s",
        }


def chat_log(repeat, answer=None, echoed=None):
    question = {"role": "user", "content": text_of(PROMPT)}
    history = [question, {"role": "assistant", "content": text_of(repeat), **(echoed or {})}]
    message = {"role": "assistant", "content": text_of(ANSWER), "tool_calls": None, **(answer or {})}
    for second, messages, tokens in ((0, [question], len(PROMPT)), (30, history, len(PROMPT + repeat))):
        usage = {"prompt_tokens": tokens, "completion_tokens": len(ANSWER)}
        response = {"choices": [{"message": message}], "usage": usage}
        yield {"timestamp": f"2026-03-02T10:00:{second:02}", "messages": messages, "response": response}


def hits_of_second_request(path):
    """Return the tokens that it hits in a replay, which must equal those in a simulation."""
    trace = kvsim.load(path, block_size=BLOCK)
    replayed = kvsim.run(trace, policy="lru", capacity="inf", output_reuse=True).hit_tokens.item()
    assert kvsim.simulate(trace, timing=TIMING, capacity=1000).hit_tokens.item() == replayed
    return replayed


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", REPEATS)
@pytest.mark.parametrize("log", [vllm_log, sglang_log, sglang_text_log, lmcache_log, chat_log])
def test_the_next_prompt_hits_what_it_repeats(log, case, tmp_path, cli):
    repeat, num_repeated = REPEATS[case]
    path = write_lines(tmp_path / "log.jsonl", list(log(repeat)))
    expected = (len(PROMPT) + num_repeated) // BLOCK * BLOCK
    assert hits_of_second_request(path) == expected

    cli.output("convert", path, "--block-size", BLOCK, "--out", tmp_path / "log.parquet")
    assert hits_of_second_request(tmp_path / "log.parquet") == expected


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("is_sent_back", [True, False])
def test_an_answer_without_its_thinking_is_not_hit(is_sent_back, tmp_path):
    thinking = {"reasoning_content": text_of(OTHER[:20])}
    rows = list(chat_log(ANSWER, answer=thinking, echoed=thinking if is_sent_back else None))
    # A long result of a tool hides from the lengths that anything was dropped.
    rows[1]["messages"].append({"role": "tool", "content": text_of(QUESTION)})
    rows[1]["response"]["usage"]["prompt_tokens"] += len(QUESTION)
    hit_tokens = hits_of_second_request(write_lines(tmp_path / "log.jsonl", rows))
    assert hit_tokens == (len(PROMPT) + 199 * is_sent_back) // BLOCK * BLOCK
