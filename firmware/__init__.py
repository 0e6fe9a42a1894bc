"""The mirror board's firmware; installed as `mirror_controller.firmware`."""

from pathlib import Path

SOURCE_DIRECTORY = Path(__file__).parent
IMAGE = SOURCE_DIRECTORY / "mirrors.hex"
