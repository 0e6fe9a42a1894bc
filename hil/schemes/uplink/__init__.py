"""The interface between a scheme's server side and its device side, and the server's context in one round."""
