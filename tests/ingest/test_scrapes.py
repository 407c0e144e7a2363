"""Reading saved copies of vLLM's and SGLang's `/metrics`."""

import math

import pytest
from scrapes import sglang_page, vllm_page

from kvsim.errors import KvsimError
from kvsim.ingest.scrapes import read_scrapes

EARLIER = vllm_page(1000, 100, [0.05] * 10, preemptions=1)
LATER = vllm_page(5000, 3100, [0.05] * 10 + [0.3] * 8 + [3, 20], preemptions=4)


@pytest.fixture
def read(tmp_path):
    def read_pages(*pages):
        paths = [tmp_path / f"scrape-{number}.txt" for number in range(len(pages))]
        for path, page in zip(paths, pages, strict=True):
            path.write_bytes(page.encode() if isinstance(page, str) else page)
        return read_scrapes(paths)

    return read_pages


def test_two_scrapes_give_what_happened_between_them(read):
    metrics = read(EARLIER, LATER)
    assert (metrics.requests, metrics.input_tokens, metrics.token_hit_rate, metrics.preemptions) == (10, 4000, 0.75, 3)
    assert metrics.mean_ttft_seconds == pytest.approx(2.54)
    assert [metrics.ttft_bounds(percent) for percent in (50, 90, 99)] == [(0.1, 0.5), (2.5, 5), (10, math.inf)]
    assert (metrics.caches, metrics.cache_tokens, metrics.is_since_start) == (1, 16_000, False)


def test_one_scrape_gives_all_since_the_start(read):
    metrics = read(LATER)
    assert (metrics.requests, metrics.token_hit_rate, metrics.is_since_start) == (20, 0.62, True)


def test_ranks_and_replicas_add_up_and_each_cache_is_counted_once(read):
    replicas = [vllm_page(1000, 500, [1], engines=2, started=started) for started in (1.7e9, 1.8e9)]
    metrics = read("".join(replicas))
    assert (metrics.requests, metrics.input_tokens, metrics.caches, metrics.cache_tokens) == (4, 4000, 4, 16_000)


def test_sglang_counts_every_tier_and_no_rank_twice(read):
    metrics = read(sglang_page(1000, 0, 0, [1], 0), sglang_page(5000, 2000, 1000, [1, 2, 2], 5))
    assert (metrics.requests, metrics.token_hit_rate, metrics.preemptions) == (2, 0.75, 10)
    assert (metrics.caches, metrics.cache_tokens) == (2, 64_000)


def test_an_older_vllm_gives_its_lookups(read):
    page = LATER.replace("prompt_tokens_cached", "prefix_cache_hits")
    page += "vllm:prefix_cache_queries_total 8000\nvllm:external_prefix_cache_hits_total 900\n"
    assert read(page).token_hit_rate == 0.5


@pytest.mark.parametrize(
    "page",
    [LATER.replace("\n", "\r\n"), "\ufeff" + LATER, LATER.rstrip(), LATER.replace("vllm:", "vllm_"), LATER + "# EOF\n"],
)
def test_other_ways_of_saving_a_page(read, page):
    assert read(page) == read(LATER)


@pytest.mark.parametrize(
    ("pages", "message"),
    [
        ([LATER, EARLIER], "Give the earlier scrape first"),
        ([EARLIER, LATER.replace("1700000000.0", "1.8e9")], "different servers, or the server restarted"),
        ([LATER, LATER], "served no request between"),
        ([EARLIER + LATER], "two scrapes of the same server"),
        ([EARLIER, LATER, LATER], "3 were given"),
        ([LATER + sglang_page(1, 0, 0, [], 0)], "both vLLM and SGLang"),
        (["router_requests_total 5\n"], "Scrape the engine itself"),
        ([""], "has no vllm:prompt_tokens_total"),
        (['{"detail":"Not Found"}'], "scrape-0.txt, line 1"),
        ([LATER[: LATER.index('le="5.0"')]], "scrape-0.txt, line 15"),
        ([LATER.encode("utf-16")], "not text in UTF-8"),
    ],
)
def test_scrapes_that_cannot_be_used(read, pages, message):
    with pytest.raises(KvsimError, match=message):
        read(*pages)
