"""How heads and columns are divided among ranks."""

from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from parallel.partition import Heads, split, split_columns


@given(st.integers(1, 300_000), st.integers(1, 64), st.sampled_from([split, split_columns]))
def test_parts_tile_the_whole_and_are_nearly_even(extra, parts, divide):
    total = parts - 1 + extra
    spans = [divide(total, parts, index) for index in range(parts)]
    assert [0, *(span.stop for span in spans)] == [*(span.start for span in spans), total]
    assert all(spans) and max(map(len, spans)) <= total / parts * 1.07 + 1


@given(st.integers(1, 12), st.integers(1, 9), st.data())
def test_each_query_head_has_one_rank_which_also_holds_its_kv_head(kv, group, data):
    heads = Heads(kv * group, kv, 8)
    tp = data.draw(st.integers(1, heads.query))
    shards = [heads.shard(tp, rank) for rank in range(tp)]
    assert [head for query, _ in shards for head in query] == list(range(heads.query))
    for query, kv_heads in shards:
        local_group = len(query) // len(kv_heads)
        used_kv_heads = [kv_heads[index // local_group] for index in range(len(query))]
        assert used_kv_heads == [head // group for head in query]
    for (_, one), (_, other) in combinations(shards, 2):
        assert one == other or not set(one) & set(other)


def test_what_cannot_be_split_is_refused_with_the_numbers():
    with pytest.raises(ValueError, match="tp=10 .* 9 attention heads"):
        Heads(9, 3, 64).shard(10, 0)
    with pytest.raises(ValueError, match="7 query heads .* 2 KV heads"):
        Heads(7, 2, 64)
