"""The physical layer, which implements the `Link` signal model on free-running radios."""
