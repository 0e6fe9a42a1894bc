"""A user scheme that fails as a shared GPU does."""

import psutil

from hil.schemes.mirror import Mirror, MirrorSettings

has_failed_assertion = False


class GpuSchemeSettings(MirrorSettings):
    max_worker_count: int = 99
    """With more worker processes than this, the run is out of memory."""
    fails_assertion: bool = False
    """Whether this run fails a device-side assertion, which also fails all later runs of its process."""


class GpuScheme(Mirror):
    settings_model = GpuSchemeSettings

    def aggregate(self, updates, weights, link, rng):
        global has_failed_assertion
        has_failed_assertion |= self.settings.fails_assertion
        if has_failed_assertion:
            raise RuntimeError("CUDA error: device-side assert triggered")
        if sum(map(is_worker, psutil.Process().parent().children())) > self.settings.max_worker_count:
            raise RuntimeError("CUDA error: out of memory")
        return super().aggregate(updates, weights, link, rng)


def is_worker(process):
    try:
        return "--multiprocessing-fork" in process.cmdline()
    except psutil.NoSuchProcess:
        return False
