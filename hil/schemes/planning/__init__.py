"""Transceiver plans of analog bursts, and the objectives that they minimize."""
