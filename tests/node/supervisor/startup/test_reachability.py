"""Which node is blamed when the nodes do not reach each other."""

import pytest

from slurm_bench.common.faults import Fault
from slurm_bench.contract.agents import Node, NodeFabric
from slurm_bench.contract.startup import Reached
from slurm_bench.node.supervisor.startup.reachability import check_addresses, judge, needs_all_pairs
from tests.helpers.support import SPLIT, plan


def verdict(count, broken, down=None, all_pairs=True):
    """`broken` tells whether a connection from one node to another fails. Nodes count from 1."""
    numbers = range(1, count + 1)
    nodes = [Node(f"n{number}", f"10.0.0.{number}", fabric=NodeFabric("ib0")) for number in numbers]
    replies = [Reached({f"n{b}": "timed out" for b in numbers if a != b and broken(a, b)}, a == down) for a in numbers]
    return judge(nodes, replies, all_pairs)


@pytest.mark.parametrize(
    ("count", "broken", "down", "blamed"),
    [
        (4, lambda a, b: 3 in (a, b), None, "n3"),
        (4, lambda a, b: b == 3, None, "n3"),
        (3, lambda a, b: 1 in (a, b), None, "n1"),
        (2, lambda a, b: True, 2, "n2"),
        (2, lambda a, b: True, None, None),
        (4, lambda a, b: True, None, None),
        (4, lambda a, b: {a, b} == {2, 3}, None, None),
    ],
    ids=["cut off", "its firewall", "the first", "no link", "one of two", "the wrong interface", "one pair"],
)
def test_a_node_is_avoided_only_if_the_failed_connections_single_it_out(count, broken, down, blamed):
    error = verdict(count, broken, down).to_error()
    assert (error.kind, error.node, error.blames_node) == ("fabric", blamed, bool(blamed))


def test_the_message_names_both_ends_the_address_and_the_interface():
    headline = verdict(3, lambda a, b: 3 in (a, b)).headline
    assert headline == "The node n3 is cut off. n1 cannot connect to n3 at 10.0.0.3 on ib0: timed out."


def test_a_connection_that_the_job_does_not_need_may_fail():
    assert verdict(3, lambda a, b: a != 1, all_pairs=False) is None


@pytest.mark.parametrize(
    ("change", "expected"),
    [({"deployment.workers": {"count": 2, "tp": 8}}, False), ({"deployment.workers.tp": 16}, True), (SPLIT, True)],
)
def test_only_whole_workers_on_one_node_each_need_no_connections_among_them(change, expected):
    assert needs_all_pairs(plan(change).jobs[0].for_node().task) is expected


@pytest.mark.parametrize(("address", "is_blamed"), [("10.0.0.2", True), (None, False)])
def test_a_node_without_an_address_is_blamed_only_if_another_has_one(address, is_blamed):
    with pytest.raises(Fault, match="n1 has no IPv4 address on the interface ib0") as raised:
        check_addresses([Node("n1", None), Node("n2", address)], "ib0")
    assert raised.value.to_error().blames_node is is_blamed
