"""Channel state information (CSI) for analog schemes: which states are sounded, when, and with how many pilots."""
