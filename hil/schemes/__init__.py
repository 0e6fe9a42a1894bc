"""Aggregation schemes, which estimate the devices' mean update over a link. Each scheme has one module."""
