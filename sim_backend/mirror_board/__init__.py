"""Simulated mirror boards: the firmware image under simavr, and an in-process bank for fast tests."""

from sim_backend.mirror_board.board import SimulatedBoard
from sim_backend.mirror_board.chip import ARDUINO_BOOTLOADER, Chip
from sim_backend.mirror_board.in_process import InProcessBank

__all__ = ["ARDUINO_BOOTLOADER", "Chip", "InProcessBank", "SimulatedBoard"]
