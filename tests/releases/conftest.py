import os

import pytest

from releases import RELEASES, trees

pytest.register_assert_rewrite("releases.comparing", "releases.recording")


@pytest.fixture(scope="session", params=RELEASES)
def version(request):
    return request.param


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The latest release's own code."""
    try:
        return trees.check_out(list(RELEASES.values())[-1], tmp_path_factory.mktemp("released"))
    except trees.MissingCommitError as error:
        reason = str(error)
    if os.environ.get("CI", "").lower() in ("true", "1"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)
