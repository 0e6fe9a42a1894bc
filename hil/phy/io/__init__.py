"""Frame-timed access to the rig: sample streams, mirror switching, beamforming and queue depth."""
