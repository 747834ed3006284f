"""Presses the button on `shardbot setup`'s page, for a machine with no browser: `python -m tests.adopt.browser URL`."""

import html
import re
import sys

import requests


def read_form(url):
    """Where the form goes, and its manifest."""
    page = requests.get(url, timeout=60).text
    return [html.unescape(re.search(f'{name}="([^"]*)"', page)[1]) for name in ("action", "value")]


if __name__ == "__main__":
    action, manifest = read_form(sys.argv[1])
    requests.post(action, {"manifest": manifest}, timeout=60).raise_for_status()
