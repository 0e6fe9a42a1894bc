"""Fingerprints of the user's model, loss, algorithm and scheme, which detect a change when a run or sweep resumes."""
