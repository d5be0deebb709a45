import numpy as np
from numpy.testing import assert_array_equal

from lowdim.trees.builder import build_tree


def test_splitting_by_binary_digits_sorts_the_rows():
    keys = np.random.default_rng(0).permutation(64)

    def get_key_bit(rows, nodes):  # The tree is complete, so a node's index gives its depth.
        return (keys[rows] >> (5 - np.log2(nodes + 1).astype(int))) % 2 == 1

    tree = build_tree(
        64, 4, lambda rows, offsets, nodes: get_key_bit(rows, np.repeat(nodes, np.diff(offsets)))
    )
    assert_array_equal(keys[tree.order] // 4, np.arange(64) // 4)
    assert_array_equal(tree.get_leaf_offsets(), np.arange(0, 65, 4))
    assert_array_equal(tree.find_leaves(64, get_key_bit), 15 + keys // 4)


def test_a_node_with_a_one_sided_split_remains_a_leaf():
    tree = build_tree(10, 2, lambda rows, offsets, nodes: rows >= 3)
    assert_array_equal(tree.left, [1, -1, -1])
    assert_array_equal(tree.get_leaf_offsets(), [0, 3, 10])
