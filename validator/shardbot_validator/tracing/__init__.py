"""Finds the first wrong op of a real run.

Each rank only writes down what it holds, and the ranks' notes are compared once the run is over. So tracing adds no
collective to the run: it cannot hang one, even where a rank makes a call alone, and does not lean on `full_tensor`.
"""
