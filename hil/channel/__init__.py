"""Channel estimation from pilots, channel surveys and their analysis, and band occupancy."""
