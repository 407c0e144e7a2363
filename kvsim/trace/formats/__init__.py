"""One reader a format. Detection takes the first that recognises a row, so the general ones come last."""

from kvsim.trace.formats.mooncake import Mooncake
from kvsim.trace.formats.reader import Reader
from kvsim.trace.formats.weka import Weka

READERS: dict[str, type[Reader]] = {reader.name: reader for reader in (Weka, Mooncake)}
