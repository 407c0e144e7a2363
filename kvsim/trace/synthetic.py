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


@dataclass(frozen=True)
class SyntheticAgents:
    """Sizes are tokens and times are seconds. Each is the median of a log-normal law, or a chance."""

    sessions: int = 200
    seed: int = 0
    requests: float = 69
    requests_spread: float = 1.35
    system_prompt: int = 20_000
    first_prompt: float = 8_000
    tool_result: float = 230
    output: float = 376
    context_limit: int = 245_000
    tool_gap: float = 1.65
    human_gap: float = 88
    away_gap: float = 8_800
    end_turn: float = 0.15
    away: float = 0.09
    rewrite: float = 0.15
    subagent: float = 0.015
    broken_prefix: float = 0.0

    def __post_init__(self) -> None:
        for field in fields(self):
            value, most = getattr(self, field.name), 1 if field.name in _CHANCES else 10**9
            least = 1 if field.name in ("sessions", "requests") else 0
            if isinstance(value, str) or not least <= value <= most or (field.type is int and value % 1):
                kind = "a whole number" if field.type is int else "a number"
                raise TraceError(f"synthetic: {field.name} must be {kind} from {least} to {most:,}")


def generate(workload: SyntheticAgents) -> Trace:
    builder, lanes = Builder(), ChainBuilder()
    system_blocks = workload.system_prompt // BLOCK_SIZE
    systems = [lanes.extend(EMPTY_CHAIN, 0, blocks) for blocks in (system_blocks, system_blocks // 2)]
    with progress("generating", workload.sessions) as advance:
        for number in range(workload.sessions):
            _Session(workload, number, builder, lanes, systems).run()
            advance(1)
    changed = [
        f"{f.name}={getattr(workload, f.name)}" for f in fields(workload) if getattr(workload, f.name) != f.default
    ]
    origin = Origin(
        name=":".join(["synthetic", *changed]),
        format="synthetic",
        own_clock=True,
        synthetic=True,
        caveats=[SYNTHETIC],
    )
    return builder.finish(lanes, BLOCK_SIZE, origin)


class _Session:
    def __init__(
        self, workload: SyntheticAgents, number: int, builder: Builder, lanes: ChainBuilder, systems: list[Chain]
    ) -> None:
        self.workload, self.builder, self.lanes, self.systems = workload, builder, lanes, systems
        self.name = f"synthetic {number}"
        # A stream of its own, so that a session is the same however many others there are.
        self.random = random.Random(f"{workload.seed}/{number}")
        self.left = math.ceil(min(self.draw(workload.requests, workload.requests_spread), 40 * workload.requests))
        self.now, self.agents = 0.0, 0

    def draw(self, median: float, spread: float) -> float:
        return median * math.exp(self.random.gauss(0, spread))

    def happens(self, chance: float) -> bool:
        return self.random.random() < chance

    def run(self) -> None:
        self.run_agent(self.left, pace=self.draw(1, 0.4))

    def run_agent(self, requests: int, pace: float) -> None:
        """Tool loops and human pauses. A subagent runs to its end inside one of its parent's tool calls."""
        load, agent = self.workload, self.agents
        self.agents += 1
        system = self.systems[min(agent, 1)]
        chain, shared = system, system[1]
        tokens = self.fresh_context(system)
        while requests and self.left:
            requests, self.left = requests - 1, self.left - 1
            chain = self.lanes.extend(chain, shared, tokens // BLOCK_SIZE)
            output = min(round(self.draw(load.output, 1.24)), 32_000)
            duration = 1.3 + output / 90
            ends_turn = not (requests and self.left) or (agent == 0 and self.happens(load.end_turn))
            self.builder.add(
                round(self.now * SECOND),
                chain,
                tokens,
                output,
                duration=round(duration * SECOND),
                session=self.name,
                agent=agent,
                kind=agent > 0,
                stop=Stop.END_TURN if ends_turn else Stop.TOOL_USE,
            )
            self.now += duration
            if not ends_turn:
                if agent == 0 and self.happens(load.subagent):
                    self.run_agent(math.ceil(self.draw(12, 0.7)), pace)
                self.now += self.draw(load.tool_gap * pace, 1.3)
            elif agent == 0:
                away = self.happens(load.away)
                self.now += self.draw(load.away_gap, 1.1) if away else self.draw(load.human_gap * pace, 1.25)

            shared = chain[1]
            tokens += output + min(round(self.draw(load.tool_result, 1.3)), 25_000)
            if tokens > load.context_limit:
                shared, tokens = system[1], self.fresh_context(system)
                continue
            # Both are always drawn, so that `broken_prefix` changes nothing else in the workload.
            broken, rewritten = self.happens(load.broken_prefix), self.happens(load.rewrite)
            shared -= math.ceil(self.draw(4, 1)) if rewritten else 0
            shared = system[1] if broken else max(system[1], shared)

    def fresh_context(self, system: Chain) -> int:
        return system[1] * BLOCK_SIZE + min(round(self.draw(self.workload.first_prompt, 0.7)), 10**6)
