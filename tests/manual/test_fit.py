import pytest

from tests.helpers.manual.following import follow
from tests.helpers.manual.readers import on_laptop


@pytest.mark.slow
def test_the_guide_to_fit_shows_what_its_commands_print():
    with on_laptop() as reader:
        follow("docs/guides/fit.md", reader)
