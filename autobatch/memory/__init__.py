"""Limits, measurements and traces of a device's memory."""
