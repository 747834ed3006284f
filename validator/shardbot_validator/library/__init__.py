"""A library's own ops and rules: importing it, turning its examples into small samples, and planning their cases."""
