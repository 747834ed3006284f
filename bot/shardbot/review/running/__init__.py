"""Runs cases on the trees, and puts faults to real ranks."""
