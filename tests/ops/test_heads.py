import itertools

from tpembed.ops.attention._heads import split_heads


def test_every_head_is_computed_once_beside_its_key_value_head():
    for key_value_heads, group, ranks in itertools.product(range(1, 11), range(1, 9), range(1, 17)):
        split = split_heads(key_value_heads * group, key_value_heads, ranks)
        assert len(split) == ranks
        assert [head for own in split if not own.spare for head in own.queries] == [*range(key_value_heads * group)]
        assert [head for own in split if own.first_sharer for head in own.key_values] == [*range(key_value_heads)]
        assert any(own.spare for own in split) == (ranks > key_value_heads * group)
        for own in split:
            repeats = len(own.queries) // len(own.key_values)
            assert [head // group for head in own.queries] == [head for head in own.key_values for _ in range(repeats)]


def test_28_heads_on_8_ranks():
    assert [(len(own.queries), *own.key_values) for own in split_heads(28, 4, 8)[:4]] == [
        (4, 0),
        (3, 0),
        (4, 1),
        (3, 1),
    ]
