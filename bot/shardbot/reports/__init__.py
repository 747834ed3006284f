"""What can be done with a report alone: its verdict, and its JSON."""
