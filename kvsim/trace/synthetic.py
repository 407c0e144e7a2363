"""A seeded generator of coding-agent workloads.

The defaults follow the study's published description of AgentX; results/synthetic sets the two side by side.
"""

import math
import random
from dataclasses import dataclass, fields

from kvsim.errors import TraceError
from kvsim.progress import progress
from kvsim.trace.builder import EMPTY_CHAIN, Builder, Chain, ChainBuilder
from kvsim.trace.trace import SECOND, SYNTHETIC, Origin, Stop, Trace

BLOCK_SIZE = 64
_CHANCES = ("end_turn", "away", "rewrite", "subagent", "broken_prefix")
_MAX_SETTING = 10**9

# The spread of each log-normal distribution: the standard deviation of its logarithm.
_PACE_SPREAD = 0.4
_FIRST_PROMPT_SPREAD = 0.7
_OUTPUT_SPREAD = 1.24
_TOOL_RESULT_SPREAD = 1.3
_TOOL_GAP_SPREAD = 1.3
_HUMAN_GAP_SPREAD = 1.25
_AWAY_GAP_SPREAD = 1.1
_SUBAGENT_REQUESTS_SPREAD = 0.7
_REWRITTEN_BLOCKS_SPREAD = 1

# The medians that are not settings.
_SUBAGENT_REQUESTS = 12
_REWRITTEN_BLOCKS = 4

# Caps on the distributions' long tails.
_MAX_REQUESTS_OVER_MEDIAN = 40
_MAX_FIRST_PROMPT_TOKENS = 10**6
_MAX_OUTPUT_TOKENS = 32_000
_MAX_TOOL_RESULT_TOKENS = 25_000

_TTFT_SECONDS = 1.3
_OUTPUT_TOKENS_PER_SECOND = 90
_MAIN_AGENT = 0


@dataclass(frozen=True)
class SyntheticAgents:
    """The generator's settings. Sizes are tokens and times are seconds. A median is that of a log-normal."""

    sessions: int = 200
    seed: int = 0
    requests: float = 69
    """The median number of requests in a session, its subagents' included."""
    requests_spread: float = 1.35
    """The standard deviation of that number's logarithm."""
    system_prompt: int = 20_000
    """The prefix that all main agents share. Subagents share another, of half the length."""
    first_prompt: float = 8_000
    """The median of what follows the system prompt in an agent's first request."""
    tool_result: float = 230
    """The median of what each turn adds to the prompt, besides the last output."""
    output: float = 376
    """The median output."""
    context_limit: int = 245_000
    """An agent whose prompt grows past this starts afresh from the system prompt."""
    tool_gap: float = 1.65
    """The median pause for a tool call."""
    human_gap: float = 88
    """The median pause for the user's next message."""
    away_gap: float = 8_800
    """The median pause when the user has gone away."""
    end_turn: float = 0.15
    """The chance that an answer goes to the user, rather than calling a tool."""
    away: float = 0.09
    """The chance that the user has then gone away."""
    rewrite: float = 0.15
    """The chance that a prompt changes the last few blocks of the one before."""
    subagent: float = 0.015
    """The chance that a tool call starts a subagent."""
    broken_prefix: float = 0.0
    """The chance that a prompt shares only the system prompt with the one before."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            least = 1 if field.name in ("sessions", "requests") else 0
            most = 1 if field.name in _CHANCES else _MAX_SETTING
            if isinstance(value, str) or not least <= value <= most or (field.type is int and value % 1):
                wanted = "a whole number" if field.type is int else "a number"
                raise TraceError(f"synthetic: {field.name} must be {wanted} from {least} to {most:,}")


def generate(settings: SyntheticAgents) -> Trace:
    """Return a synthetic trace. The same settings always give the same trace."""
    builder = Builder()
    lanes = ChainBuilder()
    system_blocks = settings.system_prompt // BLOCK_SIZE
    main_system_prompt = lanes.extend(EMPTY_CHAIN, 0, system_blocks)
    subagent_system_prompt = lanes.extend(EMPTY_CHAIN, 0, system_blocks // 2)
    with progress("generating", settings.sessions) as advance:
        for number in range(settings.sessions):
            session = _Session(settings, number, builder, lanes, subagent_system_prompt)
            session.add_agent(main_system_prompt, session.requests_left)
            advance(1)
    origin = Origin(_name(settings), "synthetic", own_clock=True, synthetic=True, caveats=[SYNTHETIC])
    return builder.finish(lanes, BLOCK_SIZE, origin)


def _name(settings: SyntheticAgents) -> str:
    """Return the trace's name, which lists the settings that are not at their defaults."""
    parts = ["synthetic"]
    for field in fields(settings):
        value = getattr(settings, field.name)
        if value != field.default:
            parts.append(f"{field.name}={value}")
    return ":".join(parts)


class _Session:
    """Generates one session's requests into a builder."""

    def __init__(
        self, settings: SyntheticAgents, number: int, builder: Builder, lanes: ChainBuilder, subagent_prompt: Chain
    ) -> None:
        self.settings = settings
        self.builder = builder
        self.lanes = lanes
        self.subagent_system_prompt = subagent_prompt
        self.name = f"synthetic {number}"
        # Each session has a stream of its own, so that it is the same however many others there are.
        self.random = random.Random(f"{settings.seed}/{number}")
        requests = self.lognormal(settings.requests, settings.requests_spread)
        self.requests_left = math.ceil(min(requests, _MAX_REQUESTS_OVER_MEDIAN * settings.requests))
        # Some users and their tools are slower than others throughout.
        self.pace = self.lognormal(1, _PACE_SPREAD)
        self.now = 0.0
        self.num_agents = 0

    def lognormal(self, median: float, spread: float) -> float:
        return median * math.exp(self.random.gauss(0, spread))

    def happens(self, chance: float) -> bool:
        return self.random.random() < chance

    def add_agent(self, system_prompt: Chain, max_requests: int) -> None:
        """Generate one agent's turns. A subagent runs to its end inside one of the main agent's tool calls."""
        settings = self.settings
        agent = self.num_agents
        self.num_agents += 1
        _, system_blocks = system_prompt
        chain = system_prompt
        shared_blocks = system_blocks
        prompt_tokens = self.first_prompt_tokens(system_blocks)
        while max_requests and self.requests_left:
            max_requests -= 1
            self.requests_left -= 1
            is_last = max_requests == 0 or self.requests_left == 0
            prompt_blocks = prompt_tokens // BLOCK_SIZE
            chain = self.lanes.extend(chain, shared_blocks, prompt_blocks)
            output_tokens = min(round(self.lognormal(settings.output, _OUTPUT_SPREAD)), _MAX_OUTPUT_TOKENS)
            ends_turn = is_last or (agent == _MAIN_AGENT and self.happens(settings.end_turn))
            self.add_request(agent, chain, prompt_tokens, output_tokens, ends_turn)
            if not ends_turn:
                self.call_tool(agent)
            elif agent == _MAIN_AGENT:
                self.wait_for_user()

            tool_result_tokens = round(self.lognormal(settings.tool_result, _TOOL_RESULT_SPREAD))
            prompt_tokens += output_tokens + min(tool_result_tokens, _MAX_TOOL_RESULT_TOKENS)
            if prompt_tokens > settings.context_limit:
                prompt_tokens = self.first_prompt_tokens(system_blocks)
                shared_blocks = system_blocks
            else:
                shared_blocks = max(self.blocks_kept(prompt_blocks), system_blocks)

    def add_request(self, agent: int, chain: Chain, prompt_tokens: int, output_tokens: int, ends_turn: bool) -> None:
        """Add a request that arrives now, and move the clock to its end."""
        duration = _TTFT_SECONDS + output_tokens / _OUTPUT_TOKENS_PER_SECOND
        self.builder.add(
            round(self.now * SECOND),
            chain,
            prompt_tokens,
            output_tokens,
            duration=round(duration * SECOND),
            session=self.name,
            agent=agent,
            kind=agent != _MAIN_AGENT,
            stop=Stop.END_TURN if ends_turn else Stop.TOOL_USE,
        )
        self.now += duration

    def call_tool(self, agent: int) -> None:
        if agent == _MAIN_AGENT and self.happens(self.settings.subagent):
            requests = math.ceil(self.lognormal(_SUBAGENT_REQUESTS, _SUBAGENT_REQUESTS_SPREAD))
            self.add_agent(self.subagent_system_prompt, requests)
        self.now += self.lognormal(self.settings.tool_gap * self.pace, _TOOL_GAP_SPREAD)

    def wait_for_user(self) -> None:
        if self.happens(self.settings.away):
            self.now += self.lognormal(self.settings.away_gap, _AWAY_GAP_SPREAD)
        else:
            self.now += self.lognormal(self.settings.human_gap * self.pace, _HUMAN_GAP_SPREAD)

    def first_prompt_tokens(self, system_blocks: int) -> int:
        """Return the length of a prompt that starts afresh."""
        own_tokens = round(self.lognormal(self.settings.first_prompt, _FIRST_PROMPT_SPREAD))
        return system_blocks * BLOCK_SIZE + min(own_tokens, _MAX_FIRST_PROMPT_TOKENS)

    def blocks_kept(self, prompt_blocks: int) -> int:
        """Return how many of a prompt's blocks the next prompt starts with."""
        # Everything is drawn either way, so that `broken_prefix` changes nothing else in the workload.
        is_broken = self.happens(self.settings.broken_prefix)
        if self.happens(self.settings.rewrite):
            prompt_blocks -= math.ceil(self.lognormal(_REWRITTEN_BLOCKS, _REWRITTEN_BLOCKS_SPREAD))
        return 0 if is_broken else prompt_blocks
