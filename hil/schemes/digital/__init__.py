"""The digital uplink that `noma` and `orthogonal` share: quantization, coding, transmission and decoding."""
