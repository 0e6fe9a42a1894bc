"""Acquiring and maintaining the lock that keeps free-running radios coherent."""
