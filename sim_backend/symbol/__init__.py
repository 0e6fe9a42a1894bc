"""The symbol bench: the link's equation, evaluated directly, with perfect synchronisation."""

from sim_backend.symbol.bench import SymbolBench
from sim_backend.symbol.link import SymbolLink

__all__ = ["SymbolBench", "SymbolLink"]
