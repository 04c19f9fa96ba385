"""Advice to the operating system on the memory pages under an optimizer's state."""

import collections
import ctypes
import mmap
from collections.abc import Iterable

import torch

_HUGE_PAGE = 2 << 20
# Linux's MADV_COLLAPSE, for memory that the heap has used before.
_COLLAPSE = 25
_ADVICE = (mmap.MADV_HUGEPAGE, _COLLAPSE) if hasattr(mmap, "MADV_HUGEPAGE") else ()
_LIBC = ctypes.CDLL(None)
_madvise = _LIBC.madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def prefer_huge_pages(parts: Iterable[torch.Tensor]) -> None:
    """Ask for a huge page wherever these dense tensors fill a quarter of one.

    Huge pages save a step most of its TLB misses. A refusal costs only speed.
    """
    bytes_by_page = collections.Counter[int]()
    for part in parts:
        if not part.is_cpu:
            continue
        start = part.data_ptr()
        end = start + part.nbytes
        for page in range(start - start % _HUGE_PAGE, end, _HUGE_PAGE):
            bytes_by_page[page] += min(end, page + _HUGE_PAGE) - max(start, page)
    for page, size in bytes_by_page.items():
        if size >= _HUGE_PAGE // 4:
            for advice in _ADVICE:
                _madvise(page, _HUGE_PAGE, advice)


def release_free_pages() -> None:
    """Return the memory of a dropped checkpoint, which glibc keeps between live tensors."""
    if hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(ctypes.c_size_t(0))
