"""Reads SGLang's JSON request log, in which a request appears when it is received and again when it finishes."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from kvsim.errors import TraceError
from kvsim.ingest.formats.calls import Call, LeftOut, LoggedPrompt, cache_key, has_failed, stop_named
from kvsim.ingest.formats.chat import media_key, media_text
from kvsim.ingest.formats.prompts import PromptReader
from kvsim.ingest.records.clock import duration_of
from kvsim.ingest.records.row import REQUIRED, Row
from kvsim.settings import ReadOptions
from kvsim.trace.trace import UNKNOWN

RECEIVED = "request.received"
FINISHED = "request.finished"
# With --log-requests-level 2, SGLang keeps only this many characters at each end of a long text.
_CHARACTERS_KEPT = 1024
_ADVICE = "Start SGLang with --log-requests-level 3"
_MEDIA_FIELDS = ("image_data", "video_data", "audio_data")
_KEY_FIELDS = ("lora_path", "cache_salt", "extra_key")
# In a batch, these fields may be lists with an entry for each prompt.
_PER_PROMPT_FIELDS = ("rid", *_KEY_FIELDS, "session_params", *_MEDIA_FIELDS)
_IMAGE_PLACEHOLDER = re.compile(r"<\|(image_pad|image|media_pad)\|>|<image>|<start_of_image>|\[IMG\]")


class _Request(NamedTuple):
    """One request in a line. Its prompt is token ids or text, or the line does not have it."""

    fields: Row
    id: str
    token_ids: np.ndarray | None
    text: str | None


class _Receipt(NamedTuple):
    """What a request's finish need not read again, although its line repeats it."""

    model: Hashable
    prompt: LoggedPrompt | None
    has_token_ids: bool


class _Event(NamedTuple):
    """The receipt or the finish of one request."""

    # Its `arrival` is the time at which the event was logged.
    call: Call
    request_id: str
    # The request that this one continues, if the client uses SGLang's sessions.
    previous_request_id: str
    left_out: LeftOut | None


class SGLangReader(PromptReader):
    """Collects receipts and finishes, and at the end makes one call of each pair."""

    name = "sglang"
    allows_text_lines = True

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        self.events: dict[str, list[_Event]] = {RECEIVED: [], FINISHED: []}
        # The requests that have been received and have not finished, by their ids.
        self.unfinished: dict[str, _Receipt] = {}

    @staticmethod
    def recognises(row: Row) -> bool:
        return row.keyword("event") in (RECEIVED, FINISHED)

    def read(self, row: Row) -> None:
        kind = row.label("event", REQUIRED).lower()
        if kind not in self.events:
            self.row_counts["other events, skipped"] += 1
            return
        time = self.clock.read(row, "timestamp")
        request_id = row.value("rid")
        if kind == FINISHED and isinstance(request_id, str) and request_id in self.unfinished:
            receipt = self.unfinished[request_id]
            call = Call(place=self.place, arrival=time, model=receipt.model, prompt=receipt.prompt)
            events = [_Event(call, request_id, "", self._read_outcome(call, row.child("out"), receipt.has_token_ids))]
            del self.unfinished[request_id]
        else:
            events = [self._read_event(row, kind, time, request) for request in self._requests(row)]
        for event in events:
            if not self.is_repeat((kind, event.call.arrival, event.call.prompt), event.request_id):
                self.events[kind].append(event)

    def _requests(self, row: Row) -> list[_Request]:
        """Return the requests in a line: one, or one for each prompt of a batch."""
        fields = row.child("obj")
        request_id = row.value("rid") or fields.value("rid")
        # Decoding a list of ids into Python's numbers would take most of the time that a line does.
        token_ids = fields.plain_ids("input_ids")
        ids = fields.value("input_ids") if token_ids is None else token_ids
        text = fields.value("text")
        has_ids = token_ids is not None or bool(ids)
        prompts = ids if has_ids else text
        is_batch = isinstance(prompts, list) and prompts and (not has_ids or isinstance(prompts[0], list))
        if not is_batch:
            request_id = request_id[0] if isinstance(request_id, list) else request_id
            return [self._request(fields, request_id, prompts, has_ids=has_ids)]

        batch = Row({**fields.fields, "rid": request_id})
        lists = {
            name: values for name in _PER_PROMPT_FIELDS if isinstance(values := batch.value(name), list) and values
        }
        requests = []
        for index, prompt in enumerate(prompts):
            own_fields = Row({**batch.fields, **{name: values[index % len(values)] for name, values in lists.items()}})
            requests.append(self._request(own_fields, own_fields.value("rid"), prompt, has_ids=has_ids))
        return requests

    def _request(self, fields: Row, request_id: object, prompt: object, *, has_ids: bool) -> _Request:
        """Return a request whose `prompt` is ids or text. Raise TraceError if only the ends of that were logged."""
        text = prompt if isinstance(prompt, str) and not has_ids else None
        has_cut_ids = has_ids and isinstance(prompt, list | str) and "..." in prompt
        if has_cut_ids or (text and _is_cut(text)):
            raise TraceError(f"{self.location}: the middle of the prompt was cut out and left as '...'. {_ADVICE}")
        values = Row({"rid": request_id, "input_ids": prompt})
        return _Request(fields, values.label("rid"), values.ids("input_ids") if has_ids else None, text)

    def _read_event(self, row: Row, kind: str, time: int, request: _Request) -> _Event:
        """Return the event that a line describes for one of its requests."""
        fields = request.fields
        session = fields.child("session_params")
        call = Call(place=self.place, arrival=time)
        call.session = session.label("id") or fields.label("session_id") or fields.label("conversation_id", None)
        call.model, call.prompt = self._read_prompt(request)
        has_token_ids = request.token_ids is not None
        left_out = self._read_outcome(call, row.child("out"), has_token_ids) if kind == FINISHED else None
        if fields.has("is_cross_encoder_request"):
            left_out = LeftOut.NO_GENERATION
        elif request.id.startswith("HEALTH_CHECK"):
            left_out = LeftOut.HEALTH_CHECK
        elif call.prompt is None and kind == RECEIVED:
            raise TraceError(f"{self.location}: the request has neither input_ids nor text. {_ADVICE}")
        if kind == RECEIVED and request.id and not left_out:
            self.unfinished[request.id] = _Receipt(call.model, call.prompt, has_token_ids)
        return _Event(call, request.id, session.label("rid"), left_out)

    def _read_outcome(self, call: Call, output: Row, has_token_ids: bool) -> LeftOut | None:
        """Set what a finish says of its call. Return why the call is not replayed, or None if it is."""
        meta = output.child("meta_info")
        finish = meta.child("finish_reason")
        finish_type = finish.keyword("type")
        call.output_tokens = meta.count("completion_tokens", 0)
        call.input_tokens = meta.count("prompt_tokens", 0) or UNKNOWN
        call.reported_hit_tokens = meta.count("cached_tokens", UNKNOWN)
        call.duration = duration_of(meta, "e2e_latency", "s", 0)
        call.stop = stop_named(finish_type)
        if output.has("embedding"):
            return LeftOut.NO_GENERATION
        if not call.output_tokens and (finish_type == "abort" or has_failed(finish)):
            return LeftOut.FAILED
        # An answer is of use only if the line has all of it, in its prompt's form.
        if call.prompt and has_token_ids:
            ids = output.plain_ids("output_ids")
            # The last event of a stream may hold only the last ids.
            if ids is not None and len(ids) == call.output_tokens:
                call.answers = (self.answer_in_ids(call.prompt, ids),)
        elif call.prompt and (text := output.value("text")) and isinstance(text, str) and not _is_cut(text):
            call.answers = (self.answer_in_text(call.prompt, text),)
        return None

    def _read_prompt(self, request: _Request) -> tuple[Hashable, LoggedPrompt | None]:
        """Return a request's cache key and its prompt. The prompt is None if the event does not have it."""
        key_fields = {name: value for name in _KEY_FIELDS if (value := request.fields.value(name)) is not None}
        key = cache_key("", Row(key_fields)) if key_fields else ""
        media = {}
        for name in _MEDIA_FIELDS:
            if value := request.fields.value(name):
                media[name] = value if isinstance(value, list) else [value]

        if request.token_ids is not None:
            tokens = request.token_ids
        elif request.text is None:
            return key, None
        elif "image_data" in media and len(_IMAGE_PLACEHOLDER.findall(request.text)) == len(media["image_data"]):
            # If each image has its placeholder in the text, prompts can still share what comes before an image.
            images = iter(media.pop("image_data"))
            tokens = self.tokens_of(_IMAGE_PLACEHOLDER.sub(lambda _: media_text(next(images)), request.text))
        else:
            tokens = self.tokens_of(request.text)
        if media:
            self.row_counts["requests whose media have no known place, and so separate the whole prompt"] += 1
        return key, self.logged_prompt((key, media_key(media)) if media else key, tokens)

    def complete(self) -> None:
        by_request_id: dict[str, Call] = {}
        for first, finish in sorted(self._pairs(), key=lambda pair: pair[0].call.arrival):
            call = first.call
            reason = first.left_out or (finish.left_out if finish else None)
            if reason or not call.prompt:
                self.left_out[reason or LeftOut.NO_PROMPT] += 1
                continue
            if finish is None:
                self.row_counts["requests seen only once, kept"] += 1
                call.duration = UNKNOWN
            elif finish is first:
                self.row_counts["requests seen only once, kept"] += 1
                call.arrival -= call.duration
            else:
                self.row_counts["starts and finishes, merged"] += 1
                call.input_tokens = finish.call.input_tokens
                call.output_tokens = finish.call.output_tokens
                call.reported_hit_tokens = finish.call.reported_hit_tokens
                call.stop = finish.call.stop
                call.answers = finish.call.answers
                call.duration = max(finish.call.arrival - call.arrival, 0)
            call.continues = by_request_id.get(first.previous_request_id)
            call.is_partial = bool(first.previous_request_id)
            if first.request_id:
                by_request_id[first.request_id] = call
            self.calls.append(call)
        super().complete()

    def _pairs(self) -> Iterator[tuple[_Event, _Event | None]]:
        """Yield each request's first event and its finish, which may be None or that same event.

        Events are paired by id, and those left over by prompt, because a batch gets its ids only after its receipt.
        """
        receipts = sorted(self.events[RECEIVED], key=lambda event: event.call.arrival)
        finishes = sorted(self.events[FINISHED], key=lambda event: event.call.arrival)
        for key_of in (lambda event: event.request_id, lambda event: event.call.prompt):
            # Each list has its earliest finish last, where pop() takes it.
            waiting = defaultdict(list)
            for finish in reversed(finishes):
                waiting[key_of(finish)].append(finish)
            unpaired = []
            for receipt in receipts:
                key = key_of(receipt)
                if key and waiting[key]:
                    yield receipt, waiting[key].pop()
                else:
                    unpaired.append(receipt)
            receipts = unpaired
            finishes = [finish for same_key in waiting.values() for finish in reversed(same_key)]
        for receipt in receipts:
            yield receipt, None
        for finish in finishes:
            yield finish, finish


def _is_cut(text: str) -> bool:
    """Return whether SGLang has logged only the two ends of a text."""
    return len(text) == 2 * _CHARACTERS_KEPT + 3 and text[_CHARACTERS_KEPT:-_CHARACTERS_KEPT] == "..."
