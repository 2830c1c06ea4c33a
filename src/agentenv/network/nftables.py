"""libnftables, on the calling thread's network namespace."""

import ctypes
import threading
from functools import cache

from agentenv.errors import HostError

_AS_JSON = 1 << 4
# The library has state of its own.
_lock = threading.Lock()


@cache
def library() -> ctypes.CDLL:
    try:
        found = ctypes.CDLL("libnftables.so.1")
    except OSError:
        raise HostError("libnftables is missing; run: apt-get install nftables") from None
    found.nft_ctx_new.restype = ctypes.c_void_p
    found.nft_ctx_get_output_buffer.restype = ctypes.c_char_p
    found.nft_ctx_get_error_buffer.restype = ctypes.c_char_p
    return found


def run(commands: str, *, as_json: bool = False) -> str:
    """Blocks. They take effect together or not at all."""
    nft = library()
    with _lock:
        context = ctypes.c_void_p(nft.nft_ctx_new(0))
        try:
            nft.nft_ctx_buffer_output(context)
            nft.nft_ctx_buffer_error(context)
            nft.nft_ctx_output_set_flags(context, _AS_JSON * as_json)
            if nft.nft_run_cmd_from_buffer(context, commands.encode()):
                said = nft.nft_ctx_get_error_buffer(context).decode(errors="replace")
                raise HostError(f"nftables refused a rule: {said[:1000]}")
            return str(nft.nft_ctx_get_output_buffer(context).decode())
        finally:
            nft.nft_ctx_free(context)
