"""Any radio or channel model that GNU Radio supports, through its stock ZeroMQ blocks."""
