"""Watches a user's real run: `trace` finds its first wrong op, and `parity/` where it departs from one rank.

Each rank only writes down what it holds, and the ranks' notes are compared once the run is over. So watching adds no
collective to the run: it cannot hang one, even where a rank makes a call alone, and does not lean on `full_tensor`.
"""
