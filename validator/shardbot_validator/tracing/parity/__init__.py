"""Finds where a run on several ranks departs from the same script on one.

`watching` takes each rank's `notes`. `fitting` finds how the ranks' tensors make up the one rank's, `comparing` holds
that to a tolerance, and `judging` says which difference matters and came first. `runs` starts it all.
"""
