"""Reads vLLM's request log (--enable-log-requests), as text or from its JSON formatter.

One request is spread over several messages. At the DEBUG level come its JSON body and its "details", which have the
prompt's token ids. Then comes its receipt and, with --enable-log-outputs, its answer. Older versions have the prompt
in the receipt.
"""

import ast
import math
import re
import warnings
from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field
from datetime import date

import numpy as np

from kvsim.errors import TraceError
from kvsim.ingest.formats.calls import Call, LeftOut, cache_key, stop_named
from kvsim.ingest.formats.chat import BYTES_PER_TOKEN, media_in, media_key
from kvsim.ingest.formats.prompts import PromptReader
from kvsim.ingest.records.row import Row, RowError
from kvsim.settings import ReadOptions
from kvsim.trace.trace import SECOND, Stop

# The repr() of a Python string, or None.
_QUOTED = r"""None|'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+\""""
# The kinds of message. The first group of each is the request's id.
_DETAILS = re.compile(rf"Request (\S+) details: prompt: ({_QUOTED}), ")
_RECEIPT = re.compile(rf"Received request (\S+): (?:prompt: ({_QUOTED}), )?(?:sampling_)?params: (\w+)")
_BODY = re.compile(r"Request (\S+) JSON body: ")
_FAILURE = re.compile(r"Request (\S+) failed")
_ANSWER = re.compile(r"Generated response (\S+?)(?: \(streaming (delta|complete)\))?(?: details)?: ")
# Parts of those messages.
_OUTPUT = re.compile(rf"output: ({_QUOTED})")
_TOKEN_IDS = re.compile(r"(?:prompt|output)_token_ids: ([\[(][\d, ]*[\])]|None)")
_ADAPTER = re.compile(r"lora_request: LoRARequest\(lora_name=('[^']*'|[^,]*)")
_MAX_LOG_LEN = re.compile(r"max_log_len'?(?:=|: )(\d+)")
_TOOL = re.compile(r"""['"]\[tool_calls: ([\w.-]{1,64})\(""")
# The engine's id for a request is the id of its body, with a prefix and perhaps the number of a prompt added.
_ID_OF_BODY = re.compile(r"(?:chatcmpl-|cmpl-)?(.*?)(?:[-_]\d{1,4})?")
_TIME_WITHOUT_YEAR = re.compile(r"(\d\d)-(\d\d) (\d\d):(\d\d):(\d\d)")
_NO_YEAR = "date without a year, in whole seconds"
_DAY = 86_400 * SECOND
_ADVICE = "Start vLLM with --enable-log-requests and VLLM_LOGGING_LEVEL=DEBUG, and without --max-log-len"


@dataclass(slots=True)
class _Answer:
    """A call whose answer may still be streaming."""

    call: Call
    # The token ids that the log has of it so far. Without any, its length is estimated from its text.
    ids: "array[int]" = field(default_factory=lambda: array("Q"))


class VllmReader(PromptReader):
    """Joins the messages of each request by its id. A request becomes a call at its receipt."""

    name = "vllm"
    allows_text_lines = True

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        # The salt and the media of the bodies that have any, by the body's id.
        self.cache_keys: dict[str, Hashable] = {}
        # By request id: the prompts whose receipt is still to come, and the requests that were received.
        self.pending_prompts: dict[str, np.ndarray] = {}
        self.answers: dict[str, _Answer] = {}
        self.failed: set[Call] = set()
        # Where the first receipt without a prompt is, for the error if none has one.
        self.first_without_prompt = ""
        self.has_text_prompts = False
        # The server's --max-log-len, if the log shows it.
        self.max_log_len: int | None = None
        # For dates without a year: the latest one as a number of days, and whether one was 29 February.
        self.latest_day = 0
        self.is_leap_year = False

    @staticmethod
    def recognises(row: Row) -> bool:
        return row.has("asctime", "message") and row.keyword("name").split(".")[0] == "vllm"

    def read(self, row: Row) -> None:
        message = str(row.value("message", ""))
        if details := _DETAILS.match(message):
            request_id, quoted_text = details.groups()
            self.pending_prompts[request_id] = self._prompt_tokens(quoted_text, message[details.end() :])
        elif receipt := _RECEIPT.match(message):
            self._read_receipt(row, receipt, message[receipt.end() :])
        elif answer := _ANSWER.match(message):
            self._read_answer(row, answer, message[answer.end() :])
        elif body := _BODY.match(message):
            self._read_body(body[1], message[body.end() :])
        elif (failure := _FAILURE.match(message)) and failure[1] in self.answers:
            self.failed.add(self.answers[failure[1]].call)
        elif message.startswith(("non-default args", "args: ")):
            setting = _MAX_LOG_LEN.search(message)
            self.max_log_len = int(setting[1]) if setting else None
        elif re.match(r"Received request \S+: prompt: |Request \S+ details: ", message):
            raise RowError("its prompt is cut off")

    def _prompt_tokens(self, quoted_text: str, rest: str) -> np.ndarray:
        """Return a prompt's token ids, which are in the `rest` of its message, or else the tokens of its text."""
        logged_ids = _TOKEN_IDS.search(rest)
        if logged_ids is None or logged_ids[1].count(" ") > logged_ids[1].count(","):
            raise RowError("prompt_token_ids is missing, cut off or broken")
        if logged_ids[1] == "None":
            ids = None
            text = _unquoted(quoted_text)
            is_cut = len(text) == self.max_log_len
        else:
            ids = Row({"ids": logged_ids[1]}).ids("ids")
            # --max-log-len cuts the text and the ids to the same length, which prose never has otherwise. A text that
            # is plainly longer need not be unquoted to see that.
            text = _unquoted(quoted_text) if len(quoted_text) < 2 * len(ids) + 2 else ""
            is_cut = len(ids) == self.max_log_len or (len(text) == len(ids) > 32 and " " in text)
        if is_cut:
            raise TraceError(f"{self.location}: the prompt was cut by --max-log-len. {_ADVICE}")
        if ids is not None:
            return ids
        self.has_text_prompts = True
        return self.tokens_of(text)

    def _read_body(self, body_id: str, body: str) -> None:
        """Keep a body's salt and media. Token ids show neither, since every image has the same placeholder tokens."""
        if not any(sign in body for sign in ('"cache_salt"', '"image', '"input_image', '"video_url', "audio")):
            return
        fields = Row.parse(body.encode(errors="backslashreplace"))
        key = cache_key("", fields)
        if media := media_in(fields.value("messages") or fields.value("input")):
            key = key, media_key(media)
        if key:
            self.cache_keys[body_id] = key

    def _read_receipt(self, row: Row, receipt: re.Match[str], rest: str) -> None:
        """Add the call that a "Received request" message stands for."""
        request_id, quoted_text, params_class = receipt.groups()
        arrival = self._time(row)
        tokens = self._prompt_tokens(quoted_text, rest) if quoted_text else self.pending_prompts.pop(request_id, None)
        if params_class in ("PoolingParams", "None"):
            self.left_out[LeftOut.NO_GENERATION] += 1
            return
        if tokens is None or not len(tokens):
            self.left_out[LeftOut.NO_PROMPT] += 1
            self.first_without_prompt = self.first_without_prompt or self.location
            return
        key = self.cache_keys.get(_body_id(request_id), "")
        if key:
            self.row_counts["requests with a salt or media, which separate the whole prompt"] += 1
        adapter = _ADAPTER.search(rest)
        model = key, adapter[1] if adapter else ""
        call = Call(place=self.place, arrival=arrival, model=model, prompt=self.logged_prompt(model, tokens))
        self.answers[request_id] = _Answer(call)
        if not self.is_repeat((arrival, call.prompt), request_id):
            self.calls.append(call)

    def _read_answer(self, row: Row, header: re.Match[str], rest: str) -> None:
        """Update a call from a "Generated response" message, which has its whole answer or one streamed part."""
        request_id, streaming = header.groups()
        # The prompts of a completion are numbered from 0, and its answer is not numbered.
        answer = self.answers.get(request_id) or self.answers.get(f"{request_id}-0")
        if answer is None:
            return
        call = answer.call
        call.duration = max(self._time(row) - call.arrival, 0)
        output = _OUTPUT.match(rest)
        if output:
            rest = rest[output.end() :]
        if (ids := _TOKEN_IDS.search(rest)) and ids[1] != "None":
            answer.ids.extend(int(digits) for digits in re.findall(r"\d{1,19}", ids[1]))
            call.output_tokens = len(answer.ids)
        if not output:
            return

        quoted_text = output[1]
        if not answer.ids:
            estimate = math.ceil((len(quoted_text) - len("''")) / BYTES_PER_TOKEN)
            call.output_tokens = call.output_tokens + estimate if streaming == "delta" else estimate
        reason = rest.rpartition("finish_reason: ")[2]
        if reason not in ("", "None", "streaming_complete"):
            call.stop = stop_named(reason)
        if not streaming and (tool := _TOOL.match(quoted_text)):
            call.tool = tool[1]
            call.stop = Stop.TOOL_USE

    def _time(self, row: Row) -> int:
        """Return a message's time in microseconds.

        The text log has no year, so each date is put in the year that brings it nearest to the date before.
        """
        fields = _TIME_WITHOUT_YEAR.fullmatch(row.text("asctime"))
        if not fields:
            return self.clock.read(row, "asctime")
        month, day, hour, minute, second = map(int, fields.groups())
        if not (1 <= month <= 12 and 1 <= day <= 31):
            raise RowError("its date is not valid")
        self.is_leap_year = self.is_leap_year or (month, day) == (2, 29)
        # Any year that is not a leap year will do, since only the gaps between times matter.
        days = date(2001, month, 1).toordinal() + day
        if self.is_leap_year and month > 2:
            days += 1
        if self.latest_day:
            days += 365 * round((self.latest_day - days) / 365)
        self.latest_day = days
        self.clock.dates.spellings.add(_NO_YEAR)
        return self.latest_day * _DAY + ((hour * 60 + minute) * 60 + second) * SECOND

    def complete(self) -> None:
        if self.first_without_prompt and not self.calls:
            raise TraceError(f"{self.first_without_prompt}: the request's prompt is not logged. {_ADVICE}")
        if _NO_YEAR in self.clock.dates.spellings and len(self.clock.dates.spellings) > 1:
            raise TraceError(f"{self.trace_name}: its text lines have no year and its JSON lines do; read them apart")
        if failed := self.failed.intersection(self.calls):
            self.left_out[LeftOut.FAILED] += len(failed)
            self.calls = [call for call in self.calls if call not in failed]
        if self.pending_prompts:
            self.left_out[LeftOut.NEVER_RECEIVED] += len(self.pending_prompts)
        body_ids = set(map(_body_id, self.answers))
        if num_unmatched := len(set(self.cache_keys) - body_ids):
            self.caveats.append(
                f"{num_unmatched:,} bodies with a salt or an image match no request's id, so hits may be overcounted."
            )
        # A prompt that was logged only as text cannot be compared with an answer's ids.
        if not self.has_text_prompts:
            for answer in self.answers.values():
                if answer.ids and answer.call.prompt:
                    answer.call.answers = (self.answer_in_ids(answer.call.prompt, np.array(answer.ids)),)
        self.notes.append("A log is taken to be of one model. Salts and images are known only from its JSON bodies.")
        super().complete()


def _body_id(request_id: str) -> str:
    """Return the id under which a request's JSON body was logged."""
    parts = _ID_OF_BODY.fullmatch(request_id)
    return parts[1] if parts else request_id


def _unquoted(quoted: str) -> str:
    """Return the text that the repr() of a Python string stands for. "None" gives the empty text."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return str(ast.literal_eval(quoted) or "")
    except (ValueError, SyntaxError):
        raise RowError("its prompt is not a Python string") from None
