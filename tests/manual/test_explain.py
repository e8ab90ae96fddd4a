import pytest

from tests.helpers.manual.following import follow
from tests.helpers.manual.readers import on_laptop


@pytest.mark.slow
def test_a_reader_finds_what_limits_two_points():
    with on_laptop() as reader:
        follow("docs/guides/explain.md", reader)
