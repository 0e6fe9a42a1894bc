"""Models of a radio's oscillator, converters, mixers, queues and noise."""
