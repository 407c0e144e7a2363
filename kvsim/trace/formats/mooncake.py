"""Mooncake's JSON lines, and the dialects that borrow its field names."""

from kvsim.trace.formats.reader import Reader
from kvsim.trace.rows import Row


class Mooncake(Reader):
    name = "mooncake"
    usual_time_unit = "ms"
    usual_block_size = 512

    @staticmethod
    def recognises(row: Row) -> bool:
        return row.has("hash_ids")

    def read(self, row: Row) -> None:
        arrival, ids = self.clock.read(row, "timestamp"), row.ids("hash_ids")
        input_tokens, output_tokens = row.count("input_length"), row.count("output_length", 0)
        self.builder.add(arrival, self.chain_of(row.label("model"), ids), input_tokens, output_tokens)
