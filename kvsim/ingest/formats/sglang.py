"""Reads SGLang's JSON request log, in which a request appears when it is received and again when it finishes."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from kvsim.errors import TraceError
from kvsim.ingest.formats.calls import Call, LeftOut, LoggedAnswer, LoggedPrompt, cache_key, has_failed, stop_named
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
# In a batch, these fields may be lists with an entry for each prompt.
_PER_PROMPT_FIELDS = ("rid", "lora_path", "cache_salt", "extra_key", "session_params", *_MEDIA_FIELDS)
_IMAGE_PLACEHOLDER = re.compile(r"<\|(image_pad|image|media_pad)\|>|<image>|<start_of_image>|\[IMG\]")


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

    @staticmethod
    def recognises(row: Row) -> bool:
        return row.word("event") in (RECEIVED, FINISHED)

    def read(self, row: Row) -> None:
        kind = row.label("event", REQUIRED).lower()
        if kind not in self.events:
            self.row_counts["other events, skipped"] += 1
            return
        events = [self._read_event(row, kind, request) for request in _requests(row)]
        for event in events:
            if not self.is_repeat((kind, event.call.arrival, event.call.prompt), event.request_id):
                self.events[kind].append(event)

    def _read_event(self, row: Row, kind: str, request: Row) -> _Event:
        """Return the event that a line describes for one of its requests."""
        request_id = request.label("rid")
        session = request.child("session_params")
        output = row.child("out")
        meta = output.child("meta_info")
        finish = meta.child("finish_reason")
        call = Call(
            place=self.place,
            arrival=self.clock.read(row, "timestamp"),
            output_tokens=meta.count("completion_tokens", 0),
            input_tokens=meta.count("prompt_tokens", 0) or UNKNOWN,
            reported_hit_tokens=meta.count("cached_tokens", UNKNOWN),
            duration=duration_of(meta, "e2e_latency", "s", 0),
            stop=stop_named(finish.word("type")),
            session=session.label("id") or request.label("session_id") or request.label("conversation_id", None),
        )
        call.model, call.prompt = self._read_prompt(request)
        if call.prompt:
            call.answers = self._read_answers(call.prompt, request, output)
        left_out = None
        if output.has("embedding") or request.has("is_cross_encoder_request"):
            left_out = LeftOut.NO_GENERATION
        elif request_id.startswith("HEALTH_CHECK"):
            left_out = LeftOut.HEALTH_CHECK
        elif (finish.word("type") == "abort" or has_failed(finish)) and not call.output_tokens:
            left_out = LeftOut.FAILED
        elif call.prompt is None and kind == RECEIVED:
            raise TraceError(f"{self.location}: the request has neither input_ids nor text. {_ADVICE}")
        return _Event(call, request_id, session.label("rid"), left_out)

    def _read_prompt(self, request: Row) -> tuple[Hashable, LoggedPrompt | None]:
        """Return a request's cache key and its prompt. The prompt is None if the event does not have it."""
        ids = request.value("input_ids")
        text = request.value("text")
        key = cache_key("", Row({name: request.value(name) for name in ("lora_path", "cache_salt", "extra_key")}))
        if not ids and not isinstance(text, str):
            return key, None
        has_cut_ids = isinstance(ids, list | str) and "..." in ids
        if has_cut_ids or (not ids and _is_cut(text)):
            raise TraceError(f"{self.location}: the middle of the prompt was cut out and left as '...'. {_ADVICE}")

        media = {}
        for name in _MEDIA_FIELDS:
            if value := request.value(name):
                media[name] = value if isinstance(value, list) else [value]
        # If each image has its placeholder in the text, prompts can still share what comes before an image.
        if not ids and len(_IMAGE_PLACEHOLDER.findall(text)) == len(media.get("image_data", [])):
            images = iter(media.pop("image_data", []))
            text = _IMAGE_PLACEHOLDER.sub(lambda _: media_text(next(images)), text)
        if media:
            self.row_counts["events whose media have no known place, and so separate the whole prompt"] += 1
        tokens = Row({"input_ids": ids}).ids("input_ids") if ids else self.tokens_of(text)
        return key, self.logged_prompt((key, media_key(media)) if media else key, tokens)

    def _read_answers(self, prompt: LoggedPrompt, request: Row, output: Row) -> tuple[LoggedAnswer, ...]:
        """Return a call's `answers`. There is none unless the event has the whole answer, in its prompt's form."""
        if request.value("input_ids"):
            ids = output.value("output_ids")
            # The last event of a stream may hold only the last ids.
            num_tokens = output.child("meta_info").count("completion_tokens", 0)
            is_whole = isinstance(ids, list) and 0 < len(ids) == num_tokens and "..." not in ids
            return (self.answer_in_ids(prompt, output.ids("output_ids")),) if is_whole else ()
        text = output.value("text")
        return (self.answer_in_text(prompt, text),) if text and isinstance(text, str) and not _is_cut(text) else ()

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


def _requests(row: Row) -> list[Row]:
    """Return the requests in a line: one, or one for each prompt of a batch."""
    request = row.child("obj")
    ids = request.value("input_ids")
    text = request.value("text")
    request_id = row.value("rid") or request.value("rid")
    fields = {**request.fields, "input_ids": ids, "text": text, "rid": request_id}
    prompt_field = "input_ids" if ids else "text"
    prompts = ids or text
    is_batch = isinstance(prompts, list) and prompts and (not ids or isinstance(ids[0], list))
    if not is_batch:
        if isinstance(request_id, list):
            fields["rid"] = request_id[0]
        return [Row(fields)]

    batch = Row(fields)
    lists = {name: values for name in _PER_PROMPT_FIELDS if isinstance(values := batch.value(name), list) and values}
    requests = []
    for index, prompt in enumerate(prompts):
        own_fields = {name: values[index % len(values)] for name, values in lists.items()}
        requests.append(Row(fields | {prompt_field: prompt} | own_fields))
    return requests
