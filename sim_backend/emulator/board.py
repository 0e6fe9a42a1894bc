"""The emulated bench's mirror board."""

from sim_backend.mirror_board import SimulatedBoard


class FaultInjectionBoard(SimulatedBoard):
    """A board whose microcontroller can fail behind its USB adapter: the port stays open, but sends nothing."""

    _is_dead = False

    def set_dead(self, is_dead: bool) -> None:
        """Start or end the `dead_board` fault. Ending it resets the board."""
        has_recovered, self._is_dead = self._is_dead and not is_dead, is_dead
        if has_recovered:
            self.reset()

    def send_to_host(self, data: bytes) -> None:
        if not self._is_dead:
            super().send_to_host(data)
