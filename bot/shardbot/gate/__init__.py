"""The policy of the merge gate, as functions from values to values. The service and Actions both call it.

A route gathers a `PullState` from wherever it keeps things, and asks `decision.py` what to run, what to remember and
what to conclude, and `requests.py` how to answer a command. Nothing here reads a clock, a file or the network.
"""
