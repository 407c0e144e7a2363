"""One reader a format. Detection takes the first that recognises a row, so the general ones come last."""

from kvsim.trace.formats.bailian import Bailian
from kvsim.trace.formats.claude_code import ClaudeCode
from kvsim.trace.formats.codex import Codex
from kvsim.trace.formats.dynamo import Dynamo
from kvsim.trace.formats.lmcache import LMCache
from kvsim.trace.formats.mooncake import Mooncake
from kvsim.trace.formats.reader import Reader
from kvsim.trace.formats.request_log import RequestLog
from kvsim.trace.formats.sglang import SGLang
from kvsim.trace.formats.table import Table
from kvsim.trace.formats.tracelab import TraceLab
from kvsim.trace.formats.weka import Weka

READERS: dict[str, type[Reader]] = {
    reader.name: reader
    for reader in (Weka, Bailian, Mooncake, Dynamo, TraceLab, Codex, ClaudeCode, SGLang, RequestLog, LMCache, Table)
}
