"""Advice to the operating system on the memory pages under an optimizer's state."""

import collections
from collections.abc import Iterable

import torch

from optgraph.base.system import system

_HUGE_PAGE = 2 << 20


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
            system.advise_huge_pages(page, _HUGE_PAGE)


def release_free_pages() -> None:
    """Return the memory of a dropped checkpoint, which glibc keeps between live tensors."""
    system.trim_heap()
