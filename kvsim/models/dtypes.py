"""Lists the number types that weights and caches can have, with the bytes that one number takes."""

from kvsim.errors import KvsimError
from kvsim.specs import unknown_name_message

DTYPE_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4, "fp8": 1, "int8": 1, "fp4": 0.5, "int4": 0.5}
_OTHER_NAMES = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "float32": "fp32",
    "fp8_e4m3": "fp8",
    "fp8_e5m2": "fp8",
    "nvfp4": "fp4",
    "mxfp4": "fp4",
}


def find_dtype(option: str, name: str) -> str:
    """Return kvsim's name for a number type in any usual spelling. If it is unknown, the error names `option`."""
    dtype = _OTHER_NAMES.get(name.lower(), name.lower())
    if dtype not in DTYPE_BYTES:
        raise KvsimError(unknown_name_message(option, dtype, DTYPE_BYTES))
    return dtype
