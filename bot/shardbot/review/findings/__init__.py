"""From results to a report: new faults against old ones, rule changes, and each subject's row."""
