"""vLLM's request log (--enable-log-requests), as text or from its JSON formatter.

A request is several messages: its body and its prompt's token ids at the DEBUG level, its receipt, and with
--enable-log-outputs its answer. Older versions have the prompt in the receipt.
"""

import ast
import re
import warnings
from collections.abc import Hashable
from dataclasses import dataclass
from datetime import date

import numpy as np

from kvsim.errors import TraceError
from kvsim.ingest.formats.calls import Call, LeftOut, cache_key, stop_named
from kvsim.ingest.formats.chat import BYTES_PER_TOKEN, media_in, media_text
from kvsim.ingest.formats.prompts import PromptReader
from kvsim.ingest.records.row import Row, RowError
from kvsim.settings import ReadOptions
from kvsim.trace.trace import SECOND, UNKNOWN, Stop

_QUOTED = r"""None|'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+\""""
_DETAILS = re.compile(rf"Request (\S+) details: prompt: ({_QUOTED}), ")
_RECEIPT = re.compile(rf"Received request (\S+): (?:prompt: ({_QUOTED}), )?(?:sampling_)?params: (\w+)")
_BODY = re.compile(r"Request (\S+) JSON body: ")
_FAILURE = re.compile(r"Request (\S+) failed")
_ANSWER = re.compile(r"Generated response (\S+?)(?: \(streaming (delta|complete)\))?(?: details)?: ")
_OUTPUT = re.compile(rf"output: ({_QUOTED})")
_TOKEN_IDS = re.compile(r"(?:prompt|output)_token_ids: ([\[(][\d, ]*[\])]|None)")
_ADAPTER = re.compile(r"lora_request: LoRARequest\(lora_name=('[^']*'|[^,]*)")
_CUT_AT = re.compile(r"max_log_len'?(?:=|: )(\d+)")
_TOOL = re.compile(r"""['"]\[tool_calls: ([\w.-]{1,64})\(""")
_ID_OF_BODY = re.compile(r"(?:chatcmpl-|cmpl-)?(.*?)(?:[-_]\d{1,4})?")
_YEARLESS = re.compile(r"(\d\d)-(\d\d) (\d\d):(\d\d):(\d\d)")
_NO_YEAR = "date without a year, in whole seconds"
_DAY = 86_400 * SECOND
_ADVICE = "Start vLLM with --enable-log-requests and VLLM_LOGGING_LEVEL=DEBUG, and without --max-log-len"


@dataclass(slots=True)
class _Answer:
    """Its tokens as far as they were streamed, and whether ids counted them."""

    call: Call
    is_counted: bool = False


class VllmReader(PromptReader):
    name = "vllm"
    among_other_lines = True

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        self.keys: dict[str, Hashable] = {}
        self.prompts: dict[str, np.ndarray] = {}
        self.answers: dict[str, _Answer] = {}
        self.failed: set[Call] = set()
        self.first_without_prompt = ""
        self.cut_at: int | None = None
        self.latest_day, self.leap_days = 0, 0

    @staticmethod
    def recognises(row: Row) -> bool:
        return row.has("asctime", "message") and row.word("name").split(".")[0] == "vllm"

    def read(self, row: Row) -> None:
        message = str(row.value("message", ""))
        if found := _DETAILS.match(message):
            self.prompts[found[1]] = self._prompt(found[2], message[found.end() :])
        elif found := _RECEIPT.match(message):
            self._receive(row, found, message[found.end() :])
        elif found := _ANSWER.match(message):
            self._answer(row, found, message[found.end() :])
        elif found := _BODY.match(message):
            self._note_key(found[1], message[found.end() :])
        elif (found := _FAILURE.match(message)) and found[1] in self.answers:
            self.failed.add(self.answers[found[1]].call)
        elif message.startswith(("non-default args", "args: ")):
            self.cut_at = int(found[1]) if (found := _CUT_AT.search(message)) else None
        elif re.match(r"Received request \S+: prompt: |Request \S+ details: ", message):
            raise RowError("its prompt is cut off")

    def _prompt(self, quoted: str, rest: str) -> np.ndarray:
        found = _TOKEN_IDS.search(rest)
        if found is None or found[1].count(" ") > found[1].count(","):
            raise RowError("prompt_token_ids is missing, cut off or broken")
        ids = Row({"ids": found[1]}).ids("ids") if found[1] != "None" else None
        text = _unquoted(quoted) if ids is None or len(quoted) < 2 * len(ids) + 2 else ""
        # --max-log-len cuts the text and the ids to one length, which they never have otherwise.
        length = len(text) if ids is None else len(ids)
        if length == self.cut_at or (ids is not None and len(text) == length > 32 and " " in text):
            raise TraceError(f"{self.here}: the prompt was cut by --max-log-len. {_ADVICE}")
        return self.tokens_of(text) if ids is None else ids

    def _note_key(self, request_id: str, body: str) -> None:
        """Only the body shows a salt, or which image a run of placeholder tokens stands for."""
        if any(mark in body for mark in ('"cache_salt"', '"image', '"input_image', '"video_url', "audio")):
            fields = Row.parse(body.encode(errors="backslashreplace"))
            media = media_in(fields.value("messages") or fields.value("input"))
            if key := (cache_key("", fields), media_text(media)[:32]) if media else cache_key("", fields):
                self.keys[request_id] = key

    def _receive(self, row: Row, receipt: re.Match[str], rest: str) -> None:
        request_id, arrival = receipt[1], self._time(row)
        tokens = self._prompt(receipt[2], rest) if receipt[2] else self.prompts.pop(request_id, None)
        if receipt[3] in ("PoolingParams", "None"):
            self.left_out[LeftOut.NO_GENERATION] += 1
        elif tokens is None or not len(tokens):
            self.left_out[LeftOut.NO_PROMPT] += 1
            self.first_without_prompt = self.first_without_prompt or self.here
        else:
            body_id = _ID_OF_BODY.fullmatch(request_id)
            key = self.keys.get(body_id[1], "") if body_id else ""
            self.rows["requests with a salt or media, which separate the whole prompt"] += bool(key)
            model = key, adapter[1] if (adapter := _ADAPTER.search(rest)) else ""
            call = Call(self.place, arrival, UNKNOWN, 0, model=model, prompt=self.logged_prompt(model, tokens))
            self.answers[request_id] = _Answer(call)
            if not self.is_repeat((arrival, call.prompt), request_id):
                self.calls.append(call)

    def _answer(self, row: Row, found: re.Match[str], rest: str) -> None:
        # A completion's prompts are numbered, and its answer is not.
        answer = self.answers.get(found[1]) or self.answers.get(f"{found[1]}-0")
        if answer is None:
            return
        call, output = answer.call, _OUTPUT.match(rest)
        rest = rest[output.end() :] if output else rest
        call.duration = max(self._time(row) - call.arrival, 0)
        if (ids := _TOKEN_IDS.search(rest)) and ids[1] != "None":
            call.output_tokens = call.output_tokens * answer.is_counted + len(re.findall(r"\d+", ids[1]))
            answer.is_counted = True
        if output and not answer.is_counted:
            estimate = -(-(len(output[1]) - 2) // BYTES_PER_TOKEN)
            call.output_tokens = estimate + call.output_tokens * (found[2] == "delta")
        reason = rest.rpartition("finish_reason: ")[2] if output else ""
        if reason not in ("", "None", "streaming_complete"):
            call.stop = stop_named(reason)
        if output and not found[2] and (tool := _TOOL.match(output[1])):
            call.tool, call.stop = tool[1], Stop.TOOL_USE

    def _time(self, row: Row) -> int:
        """The text log has no year, so a day is placed nearest to the one before."""
        found = _YEARLESS.fullmatch(row.text("asctime"))
        if not found:
            return self.clock.read(row, "asctime")
        month, day, hour, minute, second = map(int, found.groups())
        if not (1 <= month <= 12 and 1 <= day <= 31):
            raise RowError("its date is not valid")
        self.leap_days = self.leap_days or (month, day) == (2, 29)
        days = date(2001, month, 1).toordinal() + day + self.leap_days * (month > 2)
        self.latest_day = days + 365 * round((self.latest_day - days) / 365) if self.latest_day else days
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
        if self.prompts:
            self.left_out[LeftOut.NEVER_RECEIVED] += len(self.prompts)
        claimed = {found[1] for each in self.answers if (found := _ID_OF_BODY.fullmatch(each))}
        if unclaimed := len(set(self.keys) - claimed):
            self.caveats.append(
                f"{unclaimed:,} bodies with a salt or an image match no request's id, so hits may be overcounted."
            )
        self.rows = +self.rows
        self.notes.append("A log is taken to be of one model. Salts and images are known only from its JSON bodies.")
        super().complete()


def _unquoted(quoted: str) -> str:
    try:
        with warnings.catch_warnings(action="ignore"):
            return str(ast.literal_eval(quoted) or "")
    except (ValueError, SyntaxError):
        raise RowError("its prompt is not a Python string") from None
