"""The bot as three jobs of a GitHub Actions workflow, with no server and no database.

    plan (may write, runs no PR code) -> review (runs PR code, may only read) -> publish (may write, runs no PR code)

The assignment is an output of the first job, so PR code cannot change which PR and commit are published to. What
the service keeps in its database is kept on GitHub itself: see `ledger.py`.
"""
