"""Limits, measurements, traces and forecasts of a device's memory."""
