"""Limits on input, far above real use. They bound what a damaged or hostile file can cost."""

MAX_LINE_BYTES = 512 * 2**20
MAX_JSON_DEPTH = 200
MAX_ARCHIVE_DEPTH = 5
MAX_CHAIN_BLOCKS = 2**25
MAX_TOKENS = 10**9
MAX_REQUESTS = 2**29
MAX_SECONDS = 10**10

MAX_DECOMPRESSED_BYTES = 64 * 2**30
# Past the allowance, a file may not expand more than this many times. Real traces reach about 200.
MAX_EXPANSION = 1000
EXPANSION_ALLOWANCE_BYTES = 2**30
# Zip and Parquet need to seek, so inside an archive or a pipe they are held in memory.
MAX_BUFFERED_BYTES = 2**30
