"""A program that follows a release's manual keeps working."""

import pytest

from tests.helpers import interface
from tests.helpers.support import RELEASED


@pytest.mark.slow
def test_every_name_argument_flag_exit_code_json_key_and_default_that_a_manual_showed_is_still_there():
    documented = {line for path in RELEASED.glob("documented-*.txt") for line in path.read_text().splitlines()}
    assert len(documented) > 1000
    current = interface.lines()
    may_now_be_left_out = {line for line in documented if line.replace(" required)", ")") in current}
    assert documented - current - may_now_be_left_out == set()
