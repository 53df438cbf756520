"""Benchmarks: suites of workloads, their measurement and their reports."""
