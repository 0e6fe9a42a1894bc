"""Scheduling mirror switches between queued frames, and recording the mirror state of each frame.

Time is counted in frames. The *capture frame* is the one being captured, which is ahead of the one being read.
"""

import math
import threading
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue

from hil.errors import BenchError
from hil.link import State
from hil.radios.rig import Mirrors
from hil.serialization import from_stored, stored_keys, to_stored
from mirror_controller import MirrorError, StateLostError

MAX_GUARD_FRAMES = 256
SPARE_FRAMES = 3
"""In real time, a burst adds this many frames to the guard, in case the host sends a command late."""
GUARD_DECAY = 0.02
"""A widened guard shrinks by this many frames at each switch that did not need the full guard."""
JUMP_WINDOW_SWITCHES = 200
"""One jump in the gains may be due to a passing person. A second within this many switches is attributed to the
mirrors."""
RESPONSE_TIMEOUT_S = 30.0
"""A custom mirror driver may have no timeout, and the transmitters are on while the link waits for it."""


@stored_keys(state="state", due_frame="due", is_tracked="tracked", command_frame="commanded", settled_frame="settled")
@dataclass
class Dwell:
    """An interval during which the mirrors hold one state."""

    state: int
    due_frame: int
    """The command is sent once the capture frame has reached this number."""
    is_tracked: bool
    """Whether the tracker may rely on the state's stored response."""
    command_frame: int | None = None
    settled_frame: int | None = None
    """The first frame that is certain to be captured in `state`. None until the mirrors have responded."""


class MirrorSwitcher:
    """Sends the scheduled mirror commands, and adapts the guard time to the board's response time."""

    def __init__(self, mirrors: Mirrors | None, guard_frames: int, threaded: bool) -> None:
        self._mirrors = mirrors
        self._commands: SimpleQueue[tuple[int, Future[None]] | None] = SimpleQueue()
        self._worker = None
        if threaded and mirrors:
            # A serial round trip takes as long as a frame, so the streams cannot block on it. This is a daemon thread
            # because a hung executor thread would prevent the process from exiting.
            self._worker = threading.Thread(target=self._run_worker, name="airsum-mirrors", daemon=True)
            self._worker.start()
        self._response: Future[None] | None = None
        self._command_time_s = 0.0
        self._pending_dwells: deque[Dwell] = deque()
        self._dwells: deque[Dwell] = deque()
        """The commanded dwells, starting with that of the frame being read."""
        self.min_guard_frames = guard_frames
        self.spare_frames = SPARE_FRAMES if threaded else 0
        self._guard = float(guard_frames)
        """The guard time in frames. It grows when the board responds late."""
        self._switches_since_jump: int | None = None
        """The number of switches since the gains last jumped unexpectedly, or None if they have not."""
        self.reset_count = 0
        """The number of times that the mirrors have lost their state."""

    @property
    def guard_frames(self) -> int:
        return math.ceil(self._guard)

    @property
    def is_busy(self) -> bool:
        return bool(self._pending_dwells) or self._response is not None

    @property
    def commanded_state(self) -> int | None:
        return self._dwells[-1].state if self._dwells else None

    def schedule_dwell(self, state: int, due_frame: int = 0, *, tracked: bool = True) -> Dwell:
        self._pending_dwells.append(Dwell(state, due_frame, tracked))
        return self._pending_dwells[-1]

    def cancel_pending(self) -> None:
        self._pending_dwells.clear()

    def record_gain_jump(self) -> None:
        """Record a gain jump after the guard time. A second one within `JUMP_WINDOW_SWITCHES` doubles the guard."""
        is_repeated = self._switches_since_jump is not None and self._switches_since_jump < JUMP_WINDOW_SWITCHES
        self._switches_since_jump = None if is_repeated else 0
        if is_repeated and self._mirrors:
            self.min_guard_frames = min(2 * self.min_guard_frames, max(MAX_GUARD_FRAMES, self.min_guard_frames))
            self._guard = max(self._guard, self.min_guard_frames)

    def poll(self, frames_read: int, backlog: int) -> None:
        """Process the response to the previous command, and send the next command if it is due."""
        capture_frame = frames_read + backlog
        self._process_response(capture_frame, backlog)
        if self._response is None and self._pending_dwells and self._pending_dwells[0].due_frame <= capture_frame:
            dwell = self._pending_dwells.popleft()
            dwell.command_frame = capture_frame
            if self._switches_since_jump is not None:
                self._switches_since_jump += 1
            if self._mirrors is None:
                dwell.settled_frame = capture_frame
            elif dwell.state == self.commanded_state:
                dwell.settled_frame = max(capture_frame, self._dwells[-1].settled_frame or 0)
            self._dwells.append(dwell)
            self._response = self._send_command(dwell.state)
            self._process_response(capture_frame, backlog)

    def find_dwell(self, frame_number: int) -> Dwell | None:
        """Return the dwell of frame `frame_number`, or None during a switch. Call it with nondecreasing numbers."""
        while len(self._dwells) > 1 and (self._dwells[1].command_frame or 0) <= frame_number:
            self._dwells.popleft()
        dwell = self._dwells[0] if self._dwells else None
        return dwell if dwell and dwell.settled_frame is not None and dwell.settled_frame <= frame_number else None

    def get_state(self) -> State:
        guards = [self.min_guard_frames, self._guard]
        return {
            "dwells": list(map(to_stored, self._dwells)),
            "guards": guards,
            "calm_switches": self._switches_since_jump,
        }

    def restore(self, state: State) -> None:
        self._dwells = deque(from_stored(Dwell, dwell) for dwell in state["dwells"])
        self.min_guard_frames, self._guard = (max(frames, self.min_guard_frames) for frames in state["guards"])
        self._switches_since_jump = state["calm_switches"]

    def close(self) -> None:
        if self._worker:
            self._commands.put(None)
            self._worker.join(self._get_remaining_timeout_s() if self._response else None)

    def _get_remaining_timeout_s(self) -> float:
        return self._command_time_s + RESPONSE_TIMEOUT_S - time.monotonic()

    def _send_command(self, state: int) -> Future[None]:
        response: Future[None] = Future()
        self._command_time_s = time.monotonic()
        if self._worker:
            self._commands.put((state, response))
        else:
            self._execute_command(state, response)
        return response

    def _run_worker(self) -> None:
        while command := self._commands.get():
            self._execute_command(*command)

    def _execute_command(self, state: int, response: Future[None]) -> None:
        try:
            self._apply_state(state)
        except Exception as error:
            response.set_exception(error)
        else:
            response.set_result(None)

    def _apply_state(self, state: int) -> None:
        if self._mirrors is None:
            return
        try:
            self._mirrors.apply(state)
        except StateLostError:
            self.reset_count += 1
            self._mirrors.apply(state)

    def _process_response(self, capture_frame: int, backlog: int) -> None:
        if self._response is None:
            return
        if not self._response.done():
            if self._get_remaining_timeout_s() < 0:
                raise BenchError(
                    f"the mirrors did not respond within {RESPONSE_TIMEOUT_S:g} s; check their cable and driver"
                )
            return
        response, self._response = self._response, None
        try:
            response.result()
        except MirrorError as error:
            self._dwells.clear()
            raise BenchError(str(error)) from error
        dwell = self._dwells[-1]
        if dwell.settled_frame is None and dwell.command_frame is not None:
            # Without a backlog the read has just returned, so the capture frame has only just started.
            dwell.settled_frame = max(
                capture_frame + 1 + (backlog > 0), dwell.command_frame + self.min_guard_frames - 1
            )
            self._adapt_guard(dwell.settled_frame - (dwell.due_frame or dwell.command_frame))

    def _adapt_guard(self, required_frames: int) -> None:
        if required_frames > self.guard_frames:
            self._guard = min(required_frames, 2 * self.guard_frames, max(MAX_GUARD_FRAMES, self.min_guard_frames))
        elif required_frames < self.guard_frames:
            self._guard = max(self._guard - GUARD_DECAY, self.min_guard_frames)
