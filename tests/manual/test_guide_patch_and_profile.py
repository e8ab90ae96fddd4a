import pytest

from tests.helpers.manual.following import follow
from tests.helpers.manual.readers import on_cluster


@pytest.mark.needs("sandbox")
def test_the_guide_works_as_written():
    with on_cluster() as reader:
        follow("docs/guides/patch-and-profile.md", reader)
