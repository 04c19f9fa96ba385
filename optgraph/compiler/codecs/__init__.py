"""How a step's graph decodes and encodes each storage format of `optgraph.format.codecs`."""

from optgraph.base import extensions
from optgraph.base.errors import OptgraphError
from optgraph.compiler.codecs import floats, packed
from optgraph.compiler.codecs.definition import SymbolicCodec as SymbolicCodec
from optgraph.format import codecs

_BUILT_IN: dict[str, SymbolicCodec] = {
    "plain": floats.Plain(),
    "stochastic": floats.Stochastic(),
    "master": floats.Master(),
    "split16": packed.Split16(),
    "split8": packed.Split8(),
    "8bit": packed.EightBit(),
    "linear8": packed.Linear(),
}


def in_symbols(codec: codecs.Codec) -> SymbolicCodec:
    """The functions that add a format's decoding and encoding to a graph."""
    return codec if isinstance(codec, SymbolicCodec) else _BUILT_IN[codec.name]


def register(codec: type[codecs.Codec]) -> None:
    """Add a storage format. Call it while the module that defines the class is imported.

    Args:
        codec: A subclass of both `Codec` and `SymbolicCodec`.
    """
    instance = codec()
    codecs.check_is_new(instance)
    if not isinstance(instance, SymbolicCodec):
        raise OptgraphError(f"the codec {codec.name!r} must also be a subclass of SymbolicCodec")
    extensions.note(instance)
    codecs.CODECS[codec.name] = instance
