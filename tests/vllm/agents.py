"""Plays coding agents with tools against a real server, in any of the three APIs, and keeps what they sent."""

import json
import re
import shutil
from functools import cache

import requests
from real_server import MODEL, PATIENCE_SECONDS
from tokenizers import Tokenizer
from workloads import Call

from kvsim.launch.service import Api

AGENTS = 12
TURNS = 4
# The first answers are long, so that all the first requests overlap, even on a busy machine.
_FIRST_ANSWER_TOKENS = 80
_LATER_ANSWER_TOKENS = 3
# What the stand-in for the model says when it has no script.
TOKEN = 260
_WORDS = ("build", "test", "file", "line", "error", "value", "name", "list", "type", "path", "read", "write")
_TOOL = {"name": "read_file", "description": "Reads a file."}
_TOOL_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
_ARGUMENTS = {"path": "Makefile"}
# The small model's own template leaves out tools and their calls.
_TEMPLATE = (
    "{% for tool in tools or [] %}{{ 'Tool: ' + tool.function.name + '\n' }}{% endfor %}"
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\n' + (message.content or '') }}"
    "{% for call in message.tool_calls or [] %}{{ '\nCall: ' + call.function.name }}{% endfor %}"
    "{{ '<|im_end|>\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\n' }}"
)


def model_with_tools(folder):
    """Copy the small model to a folder, with a chat template that has tools. Return the folder's name."""
    shutil.copytree(MODEL, folder, dirs_exist_ok=True)
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": _TEMPLATE}))
    return str(folder)


@cache
def _tokenizer():
    return Tokenizer.from_file(f"{MODEL}/tokenizer.json")


class Agent:
    """One session: a task, and then a tool's result after each answer."""

    def __init__(self, generator):
        self.generator = generator
        self.session = f"session-{generator.getrandbits(64)}"
        self.task = self._text(400)
        # Each answer so far, with the result of the tool that it called.
        self.turns = []

    @property
    def answer_tokens(self):
        """The length of the next answer."""
        return _LATER_ANSWER_TOKENS if self.turns else _FIRST_ANSWER_TOKENS

    def _text(self, num_words):
        return " ".join(self.generator.choices(_WORDS, k=num_words))

    def run_tool(self):
        answer = _tokenizer().decode([TOKEN] * self.answer_tokens)
        self.turns.append((answer, self._text(220)))

    def prompt_tokens(self):
        """Return the tokens that the template makes of the session so far."""
        text = f"Tool: read_file\n<|im_start|>user\n{self.task}<|im_end|>\n<|im_start|>assistant\n"
        for answer, result in self.turns:
            text += f"{answer}\nCall: read_file<|im_end|>\n<|im_start|>tool\n{result}<|im_end|>\n"
            text += "<|im_start|>assistant\n"
        return _tokenizer().encode(text).ids

    def body(self, api):
        return {Api.CHAT: self._chat, Api.RESPONSES: self._responses, Api.MESSAGES: self._messages}[api]()

    def _chat(self):
        messages = [{"role": "user", "content": self.task}]
        for turn, (answer, result) in enumerate(self.turns):
            function = {"name": "read_file", "arguments": json.dumps(_ARGUMENTS)}
            call = {"id": f"call_{turn}", "type": "function", "function": function}
            messages.append({"role": "assistant", "content": answer, "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": f"call_{turn}", "content": result})
        return {
            "messages": messages,
            "tools": [{"type": "function", "function": {**_TOOL, "parameters": _TOOL_SCHEMA}}],
            "max_tokens": self.answer_tokens,
            "stream_options": {"include_usage": True},
        }

    def _responses(self):
        # As Codex sends them: the text is in parts, and no item has an id.
        items = [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": self.task}]}]
        for turn, (answer, result) in enumerate(self.turns):
            call = {"call_id": f"call_{turn}", "name": "read_file", "arguments": json.dumps(_ARGUMENTS)}
            part = {"type": "output_text", "text": answer}
            items.append({"type": "message", "role": "assistant", "content": [part]})
            items.append({"type": "function_call", **call})
            items.append({"type": "function_call_output", "call_id": f"call_{turn}", "output": result})
        return {
            "input": items,
            "tools": [{"type": "function", **_TOOL, "parameters": _TOOL_SCHEMA}],
            "max_output_tokens": self.answer_tokens,
            "store": False,
        }

    def _messages(self):
        messages = [{"role": "user", "content": self.task}]
        for turn, (answer, result) in enumerate(self.turns):
            call = {"type": "tool_use", "id": f"call_{turn}", "name": "read_file", "input": _ARGUMENTS}
            outcome = {"type": "tool_result", "tool_use_id": f"call_{turn}", "content": result}
            messages.append({"role": "assistant", "content": [{"type": "text", "text": answer}, call]})
            messages.append({"role": "user", "content": [outcome]})
        return {
            "messages": messages,
            "tools": [{**_TOOL, "input_schema": _TOOL_SCHEMA}],
            "max_tokens": self.answer_tokens,
        }


class Fleet:
    """Agents that call one server. They name their sessions only if the lines' comments say how."""

    def __init__(self, url, api, model, generator, comments):
        self.url = url
        self.api = api
        self.model = model
        self.generator = generator
        self.session_headers = re.findall(r"in the header ([\w-]+)", " ".join(comments))
        self.agents = [Agent(generator) for _ in range(AGENTS)]
        self.calls = []
        self.cached_tokens = 0

    @property
    def hit_rate(self):
        return self.cached_tokens / sum(len(call.prompt) for call in self.calls)

    def play(self):
        """Play the first turns together, and the others one at a time. Neither depends on how fast this machine is."""
        replies = [self._send(agent, arrival_us=1000 * place) for place, agent in enumerate(self.agents)]
        for agent, reply in zip(self.agents, replies, strict=True):
            self._finish(agent, reply)
        for _ in range(1, TURNS):
            # In a fixed order, a round-robin router would keep each agent on one replica.
            self.generator.shuffle(self.agents)
            for agent in self.agents:
                self._finish(agent, self._send(agent, arrival_us=len(self.calls) * 10**6))

    def _finish(self, agent, reply):
        self.cached_tokens += _cached_tokens(reply.text)
        agent.run_tool()

    def _send(self, agent, arrival_us):
        """Send an agent's request, and return as soon as its answer has begun, so that the order of arrival is sure."""
        answer = [TOKEN] * agent.answer_tokens
        self.calls.append(
            Call(prompt=agent.prompt_tokens(), answer=answer, arrival_us=arrival_us, session=agent.session)
        )
        reply = requests.post(
            self.url + self.api,
            json={"model": self.model, "stream": True, **agent.body(self.api)},
            headers=dict.fromkeys(self.session_headers, agent.session),
            stream=True,
            timeout=PATIENCE_SECONDS,
        )
        assert reply.ok, reply.text
        return reply


def _cached_tokens(events):
    """Return the cached tokens that a stream of events reports last. Some servers leave out a count of 0."""
    assert '"usage"' in events, events
    counts = re.findall(r'"(?:cached_tokens|cache_read_input_tokens)": ?(\d+)', events)
    return int(counts[-1]) if counts else 0
