"""What a change edits, which ops that affects, and which of its edits a run has covered."""
