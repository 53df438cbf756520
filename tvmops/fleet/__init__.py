"""Tuning on several devices at once, here or over TVM's RPC.

A station runs the ordinary tuner on one device, a job at a time, and hands in each record as it is
logged. The foreman shares out the jobs and keeps the one log.
"""
