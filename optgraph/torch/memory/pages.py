"""The pages under state in torch's own memory. Huge ones save a sweep most of its TLB misses."""

import collections
import ctypes
import mmap
from collections.abc import Iterable
from typing import Any

_PAGE = 2 << 20
# For memory that is touched later, and (Linux's MADV_COLLAPSE) for what the heap has used before.
_ADVICE = (mmap.MADV_HUGEPAGE, 25) if hasattr(mmap, "MADV_HUGEPAGE") else ()
_LIBC = ctypes.CDLL(None)
_madvise = _LIBC.madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def prefer_huge_pages(parts: Iterable[Any]) -> None:
    """For each page of which these dense tensors fill a quarter. A refusal costs only speed."""
    filled = collections.Counter[int]()
    for part in parts:
        start = part.data_ptr()
        end = start + part.nbytes * part.is_cpu
        for page in range(start - start % _PAGE, end, _PAGE):
            filled[page] += min(end, page + _PAGE) - max(start, page)
    for page in (page for page, size in filled.items() if size >= _PAGE // 4):
        for advice in _ADVICE:
            _madvise(page, _PAGE, advice)


def release_free_pages() -> None:
    """glibc keeps the memory of a dropped checkpoint, which lies in holes between live tensors."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(ctypes.c_size_t(0))
