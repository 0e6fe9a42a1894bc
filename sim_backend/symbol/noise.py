"""Gaussian receiver noise in single precision."""

import numpy as np

from hil.arrays import Array, Floats


def draw_noise(rng: np.random.Generator, count: int, rms: float) -> Floats:
    """Return `count` Gaussian values by the Box-Muller transform.

    With `Generator.standard_normal`, a sum of 10 vectors of a million values takes 8% more CPU time.
    """
    bits = rng.bit_generator.random_raw((count + 1) // 2).view(np.uint32)
    bits >>= 8  # The 24 bits that a float32 holds. This is what `random` does, in half of its time.
    pairs = bits.view(np.int32).astype(np.float32).reshape(2, -1)
    radius, angle_rad = pairs[0], pairs[1]
    radius *= -(2.0**-24)
    radius += 1
    np.log(radius, out=radius)
    radius *= -2
    magnitudes = np.sqrt(radius)
    magnitudes *= rms
    angle_rad *= 2 * np.pi * 2.0**-24
    np.cos(angle_rad, out=pairs[0])
    np.sin(angle_rad, out=pairs[1])
    pairs *= magnitudes
    return pairs.ravel()[:count]


def draw_gpu_noise(rng: np.random.Generator, reference: Array, rms: float) -> Array:
    """Return Gaussian values with the shape, dtype and compute device of the tensor `reference`."""
    import torch  # Only training reaches this, so `airsum sum` need not load PyTorch.

    generator = torch.Generator(reference.device).manual_seed(int(rng.integers(2**63)))
    return torch.empty_like(reference).normal_(std=rms, generator=generator)
