"""Finds the rules that an op could have, and their conditions. It runs plain ops only, and never DTensor."""
