import pytest

from tests.helpers.manual.following import follow
from tests.helpers.manual.readers import on_laptop


@pytest.mark.slow
def test_the_tutorial_works_on_a_laptop():
    with on_laptop() as reader:
        follow("docs/tutorial.md", reader)
