"""The service: durable jobs that bring PRs up to date.

A delivery, the timer and the end of a run all ask for the same thing, a *look* at one PR. Looks at one PR run one at
a time. Each reads GitHub and the database afresh, starts or stops runs, and publishes, so their number and order do
not matter, and any job may be repeated after a crash.

    listener, sweep -> look -> fetch -> review (a worker, by parts) -> look -> comment and check
"""
