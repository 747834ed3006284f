"""The policy of the merge gate, as functions from values to values. The service and Actions both call it."""
