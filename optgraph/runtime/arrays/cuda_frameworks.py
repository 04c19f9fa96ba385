"""The libraries whose stream a state works on, and whose pool its memory comes from."""

import sys

TORCH, CUPY = "torch", "cupy"


def in_use() -> list[str]:
    """The names of the libraries that may have work on a GPU in this process."""
    names, torch = [], sys.modules.get(TORCH)
    if torch and torch.cuda.is_initialized():
        names.append(TORCH)
    if sys.modules.get(CUPY):
        names.append(CUPY)
    return names


def likeliest() -> str:
    """The library for a state that none of their arrays is bound to, or "" if there is none."""
    if names := in_use():
        return names[0]
    torch = sys.modules.get(TORCH)
    return TORCH if torch and torch.cuda.is_available() else ""


def current_stream(framework: str, number: int) -> int:
    """A library's current stream on the GPU `number`. With no library, the default stream."""
    if framework == TORCH:
        return int(sys.modules[TORCH].cuda.current_stream(number).cuda_stream)
    return int(sys.modules[CUPY].cuda.get_current_stream(number).ptr) if framework else 0


def allocate(framework: str, number: int, length: int) -> tuple[int, object]:
    """Take bytes from a library's pool. Returns their address, and the object that owns them.

    Once that object goes, the pool may reuse them for later work on the current stream.
    """
    library = sys.modules[framework]
    if framework == CUPY:
        with library.cuda.Device(number):
            pointer = library.cuda.alloc(length)
        return pointer.ptr, pointer
    try:
        tensor = library.empty(length, dtype=library.uint8, device=f"cuda:{number}")
    except library.OutOfMemoryError as error:
        raise MemoryError(error) from None
    return tensor.data_ptr(), tensor
