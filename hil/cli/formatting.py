"""Output formatting that several commands share."""


def describe_nmse(nmse_db: float | None) -> str:
    if nmse_db is None:
        return "NMSE undefined"
    if nmse_db >= 300:
        return "an unbounded NMSE"
    return "no aggregation error" if nmse_db <= -300 else f"NMSE {nmse_db:.1f} dB"
