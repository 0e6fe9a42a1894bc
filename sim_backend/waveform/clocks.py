"""Oscillator models, which a bench file gives by name or by their noise coefficients."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from hil.settings import Settings, suggest_name


class Clock(Settings):
    """Fractional-frequency noise `S_y(f) = h0 + h1 / f + h2 / f^2`. Drift and offset are drawn up to a limit.

    The upper limits are far beyond any crystal, and keep the sample clocks within what the resampler is built for.
    """

    h0: float = Field(0.0, ge=0, le=1e-15)
    h1: float = Field(0.0, ge=0, le=1e-14)
    h2: float = Field(0.0, ge=0, le=1e-14)
    drift_per_s: float = Field(0.0, ge=0, le=1e-7)
    offset_ppm: float = Field(0.0, ge=0, le=100)


ClockName = Literal["shared", "ocxo", "measured", "tcxo", "stock", "stock_bad"]

CLOCKS: dict[ClockName, Clock] = {
    "shared": Clock(),
    "ocxo": Clock(h0=2e-25, h1=7e-25, h2=6e-25, drift_per_s=1e-12, offset_ppm=0.02),
    # Fitted to the Pluto-to-Pluto captures in np.samples/ of github.com/yabool2001/temp, at commit 7e5e1e6.
    "measured": Clock(h0=6e-24, h1=2e-22, h2=6e-21, drift_per_s=5e-10, offset_ppm=25),
    "tcxo": Clock(h0=2e-21, h1=1e-22, h2=2e-20, drift_per_s=1e-10, offset_ppm=0.5),
    "stock": Clock(h0=1e-20, h1=2e-19, h2=1e-18, drift_per_s=1e-9, offset_ppm=25),
    "stock_bad": Clock(h0=2e-19, h1=3e-18, h2=3e-17, drift_per_s=2e-8, offset_ppm=25),
}
"""`ocxo` and `tcxo` have typical values. Apart from their offset, `stock` and `stock_bad` are assumptions."""


def _validate_clock(clock: Any) -> Any:
    if not isinstance(clock, dict | Clock) and str(clock) not in CLOCKS:
        raise ValueError(
            f"{clock!s:.60} is neither a clock's name nor its coefficients; {suggest_name(str(clock), CLOCKS)}"
        )
    return clock


AnyClock = Annotated[ClockName | Clock, BeforeValidator(_validate_clock)]


def get_clock_coefficients(clock: ClockName | Clock) -> Clock:
    """Return the coefficients of a named `clock`, or `clock` itself if it is not a name."""
    return clock if isinstance(clock, Clock) else CLOCKS[clock]
