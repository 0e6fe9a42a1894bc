"""A computer for each radio: the protocol, the server's end and the device's end."""
