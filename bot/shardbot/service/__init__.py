"""The GitHub App: durable jobs that bring PRs up to date.

A delivery, the timer and news from a review all ask for the same thing, an *update* of one PR. Updates of one PR run
one at a time. Each reads GitHub and the database afresh, asks the gate, starts or stops reviews, and publishes, so
their number and order do not matter, and any job may be repeated after a crash.

    listener, sweep -> update -> fetch -> review (a worker, by parts) -> update -> comment and check
"""
