"""The private parts of torch's c10d that parallel/transport/groups.py uses.

If a test here fails after an upgrade of torch, its name and its message say which call has changed.
"""

import ast
import inspect
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from parallel.transport import groups
from parallel.transport.groups import LazyGroup, default_group

# The leading parameters of each private function, to which groups.py passes its arguments by position.
POSITIONAL_PARAMETERS = {
    "_new_process_group_helper": [
        "group_size",
        "group_rank",
        "global_ranks_in_group",
        "backend",
        "store",
        "group_name",
    ],
    "_set_pg_timeout": ["timeout", "group"],
}
KEYWORD_PARAMETERS = {"_new_process_group_helper": ["timeout"]}
WORLD_TABLES = ["pg_group_ranks", "pg_map"]

MEMBERS = [1, 3]  # of four ranks, so that no member's number in the group is its global one
START_TIMEOUT = 30


def changed(name, how):
    return f"torch {torch.__version__} has changed c10d.{name}: {how}. Mend parallel/transport/groups.py"


def test_these_tests_know_every_private_name_that_is_used():
    nodes = ast.walk(ast.parse(inspect.getsource(groups)))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    used = {node.attr for node in attributes if ast.unparse(node.value) in ("c10d", "c10d._world")}
    assert used == {*POSITIONAL_PARAMETERS, "_world", *WORLD_TABLES}


@pytest.mark.parametrize("name", POSITIONAL_PARAMETERS)
def test_a_private_function_takes_the_arguments_that_it_is_given(name):
    assert hasattr(c10d, name), changed(name, "it is gone")
    signature = inspect.signature(getattr(c10d, name))
    expected = POSITIONAL_PARAMETERS[name]
    problem = changed(name, f"it now takes ({', '.join(signature.parameters)})")
    assert list(signature.parameters)[: len(expected)] == expected, problem
    try:
        signature.bind(*expected, **dict.fromkeys(KEYWORD_PARAMETERS.get(name, [])))
    except TypeError:
        pytest.fail(problem)


@pytest.mark.parametrize("name", WORLD_TABLES)
def test_torch_keeps_its_groups_in_the_tables_that_are_used(name):
    table = getattr(getattr(c10d, "_world", None), name, None)
    assert isinstance(table, dict), changed(f"_world.{name}", "it is no longer a dict")


def test_a_process_group_can_be_unbound_from_its_device():
    attribute = getattr(dist.ProcessGroup, "bound_device_id", None)
    assert getattr(attribute, "fset", None), changed("ProcessGroup.bound_device_id", "it cannot be set")


def member_group(name):
    """A group of MEMBERS, and a store in which they can meet."""
    store = dist.PrefixStore(name, default_group().get_group_store())
    return LazyGroup(store, name, MEMBERS, "gloo", START_TIMEOUT), store


def test_two_of_four_ranks_make_use_and_destroy_a_group_on_their_own(workers):
    def check(rank):
        if rank.index not in MEMBERS:
            return
        lazy_group, _ = member_group("test-use")
        group = lazy_group.get()
        place = (group.rank(), group.size())
        expected_place = (MEMBERS.index(rank.index), len(MEMBERS))
        assert place == expected_place, changed("_new_process_group_helper", f"rank and size are {place}")
        assert group in c10d._world.pg_map, changed("_world.pg_map", "a new group is not in it")
        members = dist.get_process_group_ranks(group)
        assert members == MEMBERS, changed("_world.pg_group_ranks", f"a group's ranks read {members}")

        total = torch.tensor(rank.index)
        dist.all_reduce(total, group=group)
        assert total == sum(MEMBERS)

        lazy_group.close()
        assert group not in c10d._world.pg_map, changed("_world.pg_map", "a destroyed group stays in it")

    workers(4).call(check)


def test_the_timeout_of_collectives_replaces_the_one_for_starting(workers):
    """With a short time in the place of FOREVER, a collective that one member never joins must fail soon."""

    def check(rank):
        if rank.index not in MEMBERS:
            return
        lazy_group, store = member_group("test-timeout")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(groups, "FOREVER", timedelta(milliseconds=50))
            group = lazy_group.get()
        if rank.index == MEMBERS[1]:
            store.set("connected", "")
            store.wait(["timed out"], timedelta(seconds=2 * START_TIMEOUT))
        else:
            store.wait(["connected"], timedelta(seconds=START_TIMEOUT))
            start = time.monotonic()
            with pytest.raises(RuntimeError, match="Timed out"):
                dist.all_reduce(torch.ones(1), group=group)
            waited = time.monotonic() - start
            assert waited < START_TIMEOUT / 2, changed("_set_pg_timeout", "it has no effect on Gloo")
            store.set("timed out", "")
        lazy_group.close()

    workers(4).call(check)
