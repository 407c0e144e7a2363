"""SGLang's JSON request log, in which a request appears when it is received and again when it finishes."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from kvsim.errors import TraceError
from kvsim.ingest.formats.calls import Call, LeftOut, LoggedPrompt, cache_key, has_failed, stop_named
from kvsim.ingest.formats.chat import media_text
from kvsim.ingest.formats.prompts import PromptReader
from kvsim.ingest.records.clock import duration_of
from kvsim.ingest.records.row import REQUIRED, Row
from kvsim.settings import ReadOptions
from kvsim.trace.trace import UNKNOWN

RECEIVED, FINISHED = "request.received", "request.finished"
# Level 2 keeps this much of each end of a long text.
_KEPT_ENDS = 1024
_ADVICE = "Start SGLang with --log-requests-level 3"
_MEDIA = ("image_data", "video_data", "audio_data")
_PER_PROMPT = ("rid", "lora_path", "cache_salt", "extra_key", "session_params", *_MEDIA)
_IMAGE_PLACEHOLDER = re.compile(r"<\|(image_pad|image|media_pad)\|>|<image>|<start_of_image>|\[IMG\]")


class _Event(NamedTuple):
    """`call.arrival` is when it was logged."""

    call: Call
    rid: str
    continues: str
    left_out: LeftOut | None


class SGLangReader(PromptReader):
    name = "sglang"
    among_other_lines = True

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        self.events: dict[str, list[_Event]] = {RECEIVED: [], FINISHED: []}

    @staticmethod
    def recognises(row: Row) -> bool:
        return row.word("event") in (RECEIVED, FINISHED)

    def read(self, row: Row) -> None:
        kind = row.label("event", REQUIRED).lower()
        if kind not in self.events:
            self.rows["other events, skipped"] += 1
            return
        events = [self._event(row, kind, request) for request in _requests(row)]
        for event in events:
            if not self.is_repeat((kind, event.call.arrival, event.call.prompt), event.rid):
                self.events[kind].append(event)

    def _event(self, row: Row, kind: str, request: Row) -> _Event:
        out, rid, session = row.child("out"), request.label("rid"), request.child("session_params")
        meta = out.child("meta_info")
        finish = meta.child("finish_reason")
        call = Call(self.place, self.clock.read(row, "timestamp"), UNKNOWN, meta.count("completion_tokens", 0))
        call.input_tokens, call.reported = (
            meta.count("prompt_tokens", 0) or UNKNOWN,
            meta.count("cached_tokens", UNKNOWN),
        )
        call.duration, call.stop = duration_of(meta, "e2e_latency", "s", 0), stop_named(finish.word("type"))
        call.session = session.label("id") or request.label("session_id") or request.label("conversation_id", None)
        call.model, call.prompt = self._prompt(request)
        left_out = None
        if out.has("embedding") or request.has("is_cross_encoder_request"):
            left_out = LeftOut.NO_GENERATION
        elif rid.startswith("HEALTH_CHECK"):
            left_out = LeftOut.HEALTH_CHECK
        elif (finish.word("type") == "abort" or has_failed(finish)) and not call.output_tokens:
            left_out = LeftOut.FAILED
        elif call.prompt is None and kind == RECEIVED:
            raise TraceError(f"{self.here}: the request has neither input_ids nor text. {_ADVICE}")
        return _Event(call, rid, session.label("rid"), left_out)

    def _prompt(self, request: Row) -> tuple[Hashable, LoggedPrompt | None]:
        ids, text = request.value("input_ids"), request.value("text")
        key = cache_key("", Row({name: request.value(name) for name in ("lora_path", "cache_salt", "extra_key")}))
        media = {name: each if isinstance(each, list) else [each] for name in _MEDIA if (each := request.value(name))}
        if not ids and not isinstance(text, str):
            return key, None
        if ids:
            is_cut = isinstance(ids, list | str) and "..." in ids
        else:
            is_cut = len(text) == 2 * _KEPT_ENDS + 3 and text[_KEPT_ENDS:-_KEPT_ENDS] == "..."
        if is_cut:
            raise TraceError(f"{self.here}: the middle of the prompt was cut out and left as '...'. {_ADVICE}")
        if not ids and len(_IMAGE_PLACEHOLDER.findall(text)) == len(media.get("image_data", [])):
            images = iter(media.pop("image_data", []))
            text = _IMAGE_PLACEHOLDER.sub(lambda _: media_text(next(images)), text)
        if media:
            self.rows["events whose media have no known place, and so separate the whole prompt"] += 1
        tokens = Row({"input_ids": ids}).ids("input_ids") if ids else self.tokens_of(text)
        return key, self.logged_prompt((key, media_text(media)[:32]) if media else key, tokens)

    def complete(self) -> None:
        by_rid: dict[str, Call] = {}
        for first, end in sorted(self._pairs(), key=lambda pair: pair[0].call.arrival):
            call, is_pair = first.call, end is not None and end is not first
            if why := first.left_out or (end and end.left_out) or (None if call.prompt else LeftOut.NO_PROMPT):
                self.left_out[why] += 1
                continue
            self.rows["starts and finishes, merged" if is_pair else "requests seen only once, kept"] += 1
            if end and is_pair:
                call.input_tokens, call.output_tokens = end.call.input_tokens, end.call.output_tokens
                call.reported, call.stop = end.call.reported, end.call.stop
                call.duration = max(end.call.arrival - call.arrival, 0)
            elif end:
                call.arrival -= call.duration
            else:
                call.duration = UNKNOWN
            call.continues, call.is_partial = by_rid.get(first.continues), bool(first.continues)
            by_rid[first.rid or self.here] = call
            self.calls.append(call)
        super().complete()

    def _pairs(self) -> Iterator[tuple[_Event, _Event | None]]:
        """A request's first event and its finish, paired by id or else by prompt: a batch's ids are made later."""
        starts, ends = (sorted(self.events[kind], key=lambda each: each.call.arrival) for kind in (RECEIVED, FINISHED))
        for key in (lambda event: event.rid, lambda event: event.call.prompt):
            waiting = defaultdict(list)
            for end in reversed(ends):
                waiting[key(end)].append(end)
            unpaired = []
            for start in starts:
                if key(start) and waiting[key(start)]:
                    yield start, waiting[key(start)].pop()
                else:
                    unpaired.append(start)
            starts, ends = unpaired, [end for each in waiting.values() for end in reversed(each)]
        yield from ((start, None) for start in starts)
        yield from ((end, end) for end in ends)


def _requests(row: Row) -> list[Row]:
    """One, or several for a batch."""
    request = row.child("obj")
    ids, text = request.value("input_ids"), request.value("text")
    fields = {**request.fields, "input_ids": ids, "text": text, "rid": row.value("rid") or request.value("rid")}
    prompts, name = (ids, "input_ids") if ids else (text, "text")
    if not isinstance(prompts, list) or not prompts or (ids and not isinstance(ids[0], list)):
        return [Row(fields | {"rid": fields["rid"][0]} if isinstance(fields["rid"], list) else fields)]
    lists = {key: each for key in _PER_PROMPT if isinstance(each := Row(fields).value(key), list) and each}
    return [
        Row(fields | {name: prompt} | {key: each[index % len(each)] for key, each in lists.items()})
        for index, prompt in enumerate(prompts)
    ]
