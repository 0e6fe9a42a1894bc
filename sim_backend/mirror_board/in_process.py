"""A mirror bank that needs no board or firmware."""

from collections.abc import Callable

from mirror_controller.bank import validate_mask


class InProcessBank:
    """A `MirrorBank` that switches instantly. `mask` is its state, and `on_apply` is called with each new mask."""

    def __init__(self, mirror_count: int, on_apply: Callable[[int], None] | None = None) -> None:
        self.mirror_count = mirror_count
        self.mask = 0
        self._on_apply = on_apply

    def apply(self, mask: int) -> None:
        self.mask = validate_mask(mask, self.mirror_count)
        if self._on_apply:
            self._on_apply(self.mask)
