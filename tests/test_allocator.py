import platform

import pytest

from tests.helpers import run_python


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")
def test_aligned_blocks_that_cannot_be_reused_do_not_pile_up():
    script = """
import ctypes, time
from jaxconv.allocator import _resident_bytes, keep_freed_memory
keep_freed_memory()
libc, size, start = ctypes.CDLL(None), 10**8, _resident_bytes()
def touched(size):
    block = ctypes.c_void_p()
    libc.posix_memalign(ctypes.byref(block), ctypes.c_size_t(64), ctypes.c_size_t(size))
    ctypes.memset(block, 1, size)
    return block
for block in [touched(size) for _ in range(8)][::2]:
    libc.free(block)
touched(2 * size)
deadline = time.monotonic() + 20
while _resident_bytes() - start > 7 * size and time.monotonic() < deadline:
    time.sleep(0.1)
print((_resident_bytes() - start) / size)"""
    assert float(run_python("-c", script)) == pytest.approx(4 + 2, abs=1)
