"""One reader for each log format. `reader.Reader` describes what a reader must do."""

from functools import cache
from importlib import import_module

from kvsim.ingest.formats.reader import Reader

# Each format's module and reader class. Detection takes the first that recognises a row, so general formats come last.
FORMATS = {
    "recording": "recording.RecordingReader",
    "weka": "weka.WekaReader",
    "bailian": "bailian.BailianReader",
    "mooncake": "mooncake.MooncakeReader",
    "aiperf": "mooncake.AIPerfReader",
    "aiperf-records": "aiperf_records.AIPerfRecordsReader",
    "dynamo": "dynamo.DynamoReader",
    "tracelab": "tracelab.TraceLabReader",
    "codex": "codex.CodexReader",
    "opencode": "opencode.OpenCodeReader",
    "qwen-code": "qwen_code.QwenCodeReader",
    "cline": "cline.ClineReader",
    "claude-stream": "claude_stream.ClaudeStreamReader",
    "claude-code": "claude_code.ClaudeCodeReader",
    "gemini-cli": "gemini_cli.GeminiCliReader",
    "pi": "pi.PiReader",
    "opentelemetry": "opentelemetry.OpenTelemetryReader",
    "langfuse": "langfuse.LangfuseReader",
    "sglang": "sglang.SGLangReader",
    "vllm": "vllm.VllmReader",
    "request-log": "request_log.RequestLogReader",
    "lmcache": "lmcache.LMCacheReader",
    "table": "table.TableReader",
}


@cache
def reader_of(format: str) -> type[Reader]:
    """Return the reader class of a format. Its module is imported only now, which keeps start-up quick."""
    module, name = FORMATS[format].split(".")
    reader: type[Reader] = getattr(import_module(f"{__name__}.{module}"), name)
    return reader
