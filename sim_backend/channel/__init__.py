"""The channel model and the mirrors, shared by the symbol and waveform benches."""

from sim_backend.channel.custom import CustomChannel
from sim_backend.channel.mirrors import MirrorSettings
from sim_backend.channel.model import ChannelModel
from sim_backend.channel.settings import ChannelSettings

__all__ = ["ChannelModel", "ChannelSettings", "CustomChannel", "MirrorSettings"]
