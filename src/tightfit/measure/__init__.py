"""Workloads, their measurement, and the records of it."""
