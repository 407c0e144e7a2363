"""Figures from the published study and from Mooncake's papers. They are shown beside kvsim's, and never fitted to."""

# Cache sizes in blocks, where None is unlimited, and the block hit rate that each source gives at those sizes.
VALIDATION_SIZES = (1_000, 10_000, 30_000, 50_000, 100_000, None)
ARXIV_HIT_RATES = {
    "Mooncake arXiv v3": (0.30, 0.40, 0.48, 0.50, 0.51, 0.51),
    "Mooncake arXiv v5 (second-hand)": (0.34, 0.46, 0.54, 0.55, 0.55, 0.55),
    "the study": (0.341, 0.460, 0.537, 0.551, 0.552, 0.553),
}

# From Mooncake's FAST'25 paper, for each trace: the token hit rate of an unlimited cache, which the paper calls the
# maximum cache ratio (Table 2), and the share of that rate which a cache of 3M tokens reaches (Figure 9).
FAST25_TOKENS = 3_000_000
FAST25_RATIOS = {
    "mooncake-conversation": (0.40, 0.41),
    "mooncake-toolagent": (0.59, 0.75),
    "mooncake-synthetic": (0.66, 0.48),
}

# How the published study describes its AgentX trace.
CHARACTER = {
    "idle gap p50 (s)": 2.1,
    "idle gap p90 (s)": 51.1,
    "idle gap p99 (s)": 3426,
    "gaps over 60 s (%)": 9.5,
    "gaps over 300 s (%)": 3.3,
    "gaps over 3600 s (%)": 1.0,
    "session span p50 (h)": 1.84,
    "session span p90 (h)": 28.4,
    "input tokens p50": 88_768,
    "input tokens p90": 204_288,
    "output tokens p50": 376,
    "output tokens p90": 1845,
    "requests a session p50": 70,
    "duty cycle p25 (%)": 3.4,
    "duty cycle p50 (%)": 13.9,
    "duty cycle p75 (%)": 33.9,
    "sessions under 50% duty (%)": 85.5,
}

# The published study's cache size in blocks, and its share of recomputed tokens in each range of idle gaps.
GAP_CAPACITY = 40_000
GAP_SHARES = (0.331, 0.070, 0.205, 0.086, 0.030, 0.058)
