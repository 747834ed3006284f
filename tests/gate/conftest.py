"""`bot` is each route in turn, with the settings in the test module's `SETTINGS`."""

import pytest

from tests.actions.runner import Actions, scripted_actions
from tests.service.conftest import pause, tiny_github  # noqa: F401
from tests.service.pulls import scripted_service


def says(check, *words):
    return all(word in check["output"]["title"] for word in words)


@pytest.fixture(scope="module", params=["app", "actions"])
def route(request):
    return request.param


@pytest.fixture(scope="module")
def github(route, tmp_path_factory):
    with tiny_github(tmp_path_factory.mktemp("origin")) as github:
        yield github


@pytest.fixture(scope="module")
def bot(route, github, tmp_path_factory, request):
    folder, settings = tmp_path_factory.mktemp("bot"), request.module.SETTINGS
    if route == "actions":
        with scripted_actions(folder):
            yield Actions(github, folder, **settings)
        return
    with scripted_service(github, folder, commands_per_hour=1000, **settings) as bot:
        yield bot
    assert '"level": "error"' not in bot.log()
