import pytest

from tests.helpers.manual.following import follow
from tests.helpers.manual.readers import on_laptop


@pytest.mark.slow
def test_the_readmes_session_prints_what_it_shows():
    with on_laptop() as reader:
        follow("README.md", reader)
