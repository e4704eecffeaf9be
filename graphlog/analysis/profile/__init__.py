"""Joins a profiler trace to a log, and charges the time to the code that caused it.

`schedules` reads each graph's calls from the log, and `shares` and `blocks` say whose work a call
is. `executions` finds the places in a trace where a graph ran, `alignment` and `replays` line those
up with the calls, and `join` does so for one trace. `result` adds up the traces of all ranks.
"""
