"""Pluto benches whose radios are those of an emulator."""

from hil.bench.settings import parse_bench
from hil.settings import Source, merge_overrides


def create_bench(emulator, overrides=None):
    return parse_bench(merge_overrides(emulator.pluto_bench(), overrides or {}), Source.from_python())


def get_on_air_flags(emulator):
    return [pluto.on_air for pluto in (emulator.receiver, *emulator.transmitters)]
