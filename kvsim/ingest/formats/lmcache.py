"""Reads LMCache's agent traces, in which each row has a prompt (`input`) and its answer (`output`) as strings."""

from kvsim.ingest.formats.calls import CallColumns, LoggedAnswer, LoggedPrompt
from kvsim.ingest.formats.table import TableReader
from kvsim.ingest.records.columns import TableLayout, is_number
from kvsim.ingest.records.row import Row, is_empty
from kvsim.ingest.sources import Source

# A prompt is its messages joined into one string, and the log does not say with what.
_SEPARATORS = ("\n\n", "\n", " ", "")


class LMCacheReader(TableReader):
    """Reads the rows as a table of text, and measures each answer for its output length."""

    name = "lmcache"
    usual_time_unit = "us"

    @staticmethod
    def recognises(row: Row) -> bool:
        if not row.has("timestamp", "input", "output", "session_id"):
            return False
        prompt = row.value("input")
        answer = row.value("output")
        # A table of token counts may have the same column names, and an empty or stray cell for its first prompt.
        holds_counts = is_number(prompt) or (is_number(answer) and (is_empty(prompt) or len(str(prompt)) < 16))
        return isinstance(prompt, str) and not holds_counts

    def open(self, source: Source, unit: str, first_rows: list[Row]) -> None:
        super().open(source, unit, first_rows)
        # These columns are text, even where an answer happens to be a number.
        self.numeric -= {"input", "output"}
        self.dropped_columns.add("output")

    def calls_in(self, rows: list[Row], layout: TableLayout, arrivals: list[int] | None) -> CallColumns:
        calls = super().calls_in(rows, layout, arrivals)
        if "output_tokens" not in layout.columns:
            calls["output_tokens"] = list(map(self._output_tokens, rows))
        return calls

    def _output_tokens(self, row: Row) -> int:
        answer = row.value("output", "")
        return row.count("output") if type(answer) is int else len(self.tokens_of(str(answer)))

    def answers_in(self, row: Row, prompt: LoggedPrompt) -> tuple[LoggedAnswer, ...]:
        answer = row.value("output")
        if not answer or not isinstance(answer, str):
            return ()
        return tuple(self.answer_in_text(prompt, answer, separator) for separator in _SEPARATORS)
