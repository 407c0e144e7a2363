class Nesting:
    depth: int
    deepest: int
    def close(self, text: bytes, at: int = 0) -> int: ...
