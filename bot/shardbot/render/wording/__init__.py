"""Sentences and summaries that every view of a report shares."""
