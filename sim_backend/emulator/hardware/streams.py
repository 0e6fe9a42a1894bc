"""A Pluto's two streaming devices: kernel buffers, sample formats and status registers."""

import errno
import math
import time
from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from sim_backend.emulator.hardware import tones
from sim_backend.emulator.hardware.sysfs import (
    AttributeFile,
    Channel,
    Device,
    create_constant_file,
    create_number_file,
    reject_command,
)
from sim_backend.emulator.hardware.transceiver import Transceiver
from sim_backend.waveform.air import SimulatedAir
from sim_backend.waveform.hardware.radio import CONVERTER_STEPS, Chain, Radio, TransmitChain

DEFAULT_BUFFER_COUNT, MAX_BUFFER_COUNT = 4, 64
MAX_BUFFER_SAMPLES = 1 << 24
MEMORY_SAMPLES = 1 << 26
"""The capacity of the radio's 256 MB of DMA memory."""

STATUS_REGISTER = 0x80000088


def _create_correction_files(direction: str, channel_count: int) -> dict[str, AttributeFile]:
    """Return the files of the FPGA's I/Q correction factors, which are fixed-point numbers in [-2, 2]."""
    factors = {"calibscale": 1, "calibphase": 0}
    component_indices = range(2 * channel_count)
    return {
        f"{direction}_voltage{component_index}_{name}": create_number_file(value, -2, 2)
        for component_index in component_indices
        for name, value in factors.items()
    }


class Stream(ABC):
    """A streaming device. Its clients share one kernel buffer, of the largest size that any of them requested.

    The buffer is reallocated whenever a client opens or closes it.
    """

    GAP_BIT: ClassVar[int]
    chain: Chain
    device: Device

    def __init__(self, channel_count: int) -> None:
        self._all_components = range(2 * channel_count)
        self.clients: dict[object, int] = {}
        """The buffer size in samples that each client requested."""
        self.buffer_count = DEFAULT_BUFFER_COUNT
        self.mask = 0b11
        self.cyclic = False
        self.last_transfer_s = -math.inf
        """The monotonic wall-clock time of the last buffer transfer."""
        self._register_address = 0

    @property
    def samples_per_buffer(self) -> int:
        """The number of samples in one buffer."""
        return max(self.clients.values(), default=0)

    @property
    def enabled_components(self) -> list[int]:
        """Indices of the enabled I and Q components, two for each channel."""
        return [component_index for component_index in self._all_components if self.mask >> component_index & 1]

    @property
    def sample_bytes(self) -> int:
        return 2 * self.mask.bit_count()

    def set_buffer_count(self, buffer_count: int) -> None:
        """Set the kernel buffer count. While a buffer is open, iiod ignores this and still reports success."""
        if buffer_count < 1:
            reject_command()
        if not self.clients:
            self.buffer_count = min(buffer_count, MAX_BUFFER_COUNT)

    def open(self, client: object, sample_count: int, mask: int, *, cyclic: bool) -> None:
        if client in self.clients or (self.clients and (cyclic or self.cyclic)):
            reject_command(errno.EBUSY)
        if sample_count < 1 or not 0 < mask < 1 << len(self._all_components):
            reject_command()
        if sample_count > MAX_BUFFER_SAMPLES or sample_count * self.buffer_count > MEMORY_SAMPLES:
            reject_command(errno.ENOMEM)
        self.clients[client] = sample_count
        self.mask, self.cyclic = mask, cyclic
        self.restart_dma()

    def close(self, client: object) -> None:
        del self.clients[client]
        self.restart_dma()

    def _create_debug_files(self) -> dict[str, AttributeFile]:
        def write_register(text: str) -> None:
            try:
                self._register_address, *values = (int(word, 0) for word in text.split())
            except ValueError:
                reject_command()
            if self._register_address == STATUS_REGISTER and values and values[0] & self.GAP_BIT:
                self.clear_gap()

        def read_register() -> str:
            return f"0x{self.GAP_BIT * (self._register_address == STATUS_REGISTER and self.has_gap):X}"

        return {"direct_reg_access": AttributeFile(read_register, write_register)}

    @property
    @abstractmethod
    def has_gap(self) -> bool:
        """The sticky underflow or overflow bit of the status register."""

    @abstractmethod
    def clear_gap(self) -> None: ...

    @abstractmethod
    def restart_dma(self) -> None: ...


class Adc(Stream):
    GAP_BIT = 0b100

    def __init__(self, air: SimulatedAir, radio: Radio, transceiver: Transceiver, channel_count: int) -> None:
        super().__init__(channel_count)
        self._air, self._radio, self._capture = air, radio, radio.rx.capture
        self.chain = radio.rx
        self.device = Device(
            "cf-ad9361-lpc",
            [Channel(f"voltage{index}", False, scan_element=(index, "le:S12/16>>0")) for index in self._all_components],
            transceiver.create_stream_rate_files("in", radio.rx) | _create_correction_files("in", channel_count),
            self._create_debug_files(),
            {"length_align_bytes": create_constant_file(8)},
        )
        self.restart_dma()

    @property
    def has_gap(self) -> bool:
        return self._capture.overflow

    @property
    def buffered_sample_count(self) -> int:
        return self._capture.buffered_count

    def count_missing_ticks(self, sample_count: int) -> int:
        """Return the number of sample clock ticks until `sample_count` samples are buffered."""
        return self._capture.count_ticks_until(sample_count)

    def read_samples(self, sample_count: int) -> bytes:
        """Remove the oldest `sample_count` samples, and return them as int16 with 12 significant low bits."""
        self.last_transfer_s = time.monotonic()
        levels = (
            self._air.take_samples(self._radio, sample_count)
            .view(np.float32)
            .reshape(sample_count, -1)[:, self.enabled_components]
        )
        levels *= CONVERTER_STEPS
        return np.rint(levels).clip(-CONVERTER_STEPS, CONVERTER_STEPS - 1).astype("<i2").tobytes()

    def clear_gap(self) -> None:
        self._capture.overflow = False

    def restart_dma(self) -> None:
        self._capture.channel_count = self.enabled_components[-1] // 2 + 1
        self._radio.rx.start_capture(self.samples_per_buffer * self.buffer_count)
        self.last_transfer_s = time.monotonic() if self.clients else -math.inf
        self.clear_gap()


class Dac(Stream):
    GAP_BIT = 0b001
    chain: TransmitChain

    def __init__(self, radio: Radio, transceiver: Transceiver, channel_count: int) -> None:
        super().__init__(channel_count)
        self.chain = radio.tx
        self._generators = tones.ToneGenerators(radio.tx, channel_count)
        self._has_pushed = False
        self.device = Device(
            "cf-ad9361-dds-core-lpc",
            [Channel(f"voltage{index}", True, scan_element=(index, "le:S16/16>>0")) for index in self._all_components]
            + self._generators.channels,
            transceiver.create_stream_rate_files("out", radio.tx)
            | _create_correction_files("out", channel_count)
            | self._generators.create_files(),
            self._create_debug_files(),
            {"length_align_bytes": create_constant_file(8)},
        )
        self.restart_dma()

    @property
    def has_gap(self) -> bool:
        return self.chain.underflow or (bool(self.clients) and not self._has_pushed)

    @property
    def queued_sample_count(self) -> int:
        return self.chain.queued_count

    @property
    def excess_sample_count(self) -> int:
        """The number of samples that must be transmitted before a buffer is free."""
        return max(self.queued_sample_count - (self.buffer_count - 1) * self.samples_per_buffer, 0)

    def push(self, data: bytearray) -> None:
        """Queue `data` for transmission. The DAC uses the top 12 bits of 16; DMA drops an incomplete 8-byte word."""
        if self.cyclic and self._has_pushed:
            reject_command(errno.EBUSY)
        words = np.frombuffer(data, "<i2", len(data) // 8 * 4).reshape(-1, self.sample_bytes // 2)
        if not len(words):
            reject_command()
        levels = np.zeros((len(words), len(self._all_components)), np.float32)
        levels[:, self.enabled_components] = (words >> 4) * np.float32(1 / CONVERTER_STEPS)
        samples = np.ascontiguousarray(levels.view(np.complex64)[:, 0])  # A second channel has no antenna.
        if not self._has_pushed:  # The DAC has had no samples since the buffer was opened.
            self.chain.set_underflow(True)
        self._has_pushed = True
        if self.cyclic:
            self.chain.send_cyclic(samples)
        else:
            self.chain.send(samples)
            self.last_transfer_s = time.monotonic()

    def clear_gap(self) -> None:
        self.chain.set_underflow(False)

    def restart_dma(self) -> None:
        self.chain.stop_playback()
        self._generators.select_source("buffer" if self.clients else "tones")
        self._has_pushed, self.last_transfer_s = False, -math.inf
        self.clear_gap()
