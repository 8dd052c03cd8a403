"""Holds today's code to two promises about every release.

A program written against a release keeps working, and what users stored with it opens whole.

To add a release, add its line to ``RELEASES``, and commit what this command then writes:

    PYTHONPATH=tests .venv/bin/python -m releases.make_fixtures VERSION

Never make a release's fixtures again to get a test to pass: users cannot make theirs again.
"""

RELEASES = {
    "0.1.0": "d46820cf809dc593a4f07a506afa1bbbbcc53768",
    "f0a3eda": "f0a3edaed03142a10f9d04be9659009978001a77",
}
