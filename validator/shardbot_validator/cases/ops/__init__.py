"""Cases for one op overload: its calls, and the placements that each call is tried on."""
