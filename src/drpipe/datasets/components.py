"""Connected components of table rows."""

import numpy as np
import pandas as pd
import scipy


def label_components(node_count: int, edges: np.ndarray) -> np.ndarray:
    """The component label of each node. `edges` contains pairs of node indices."""
    graph = scipy.sparse.coo_array(
        (np.ones(len(edges)), tuple(edges.reshape(-1, 2).T)), shape=(node_count, node_count)
    )
    return scipy.sparse.csgraph.connected_components(graph, directed=False)[1]


def group_by_shared_keys(*keys: pd.Series) -> np.ndarray:
    """The component label of each row. Rows with an equal value in any key are connected."""
    edges = []
    for key in keys:
        codes = pd.factorize(key)[0]
        first_indices = np.unique(codes, return_index=True)[1]
        edges.append(np.column_stack([np.arange(len(codes)), first_indices[codes]]))
    return label_components(len(keys[0]), np.concatenate(edges))


def get_group_minimum(values: pd.Series, groups: np.ndarray | pd.Series) -> pd.Series:
    """Like `groupby.transform("min")`, which pandas does not vectorize for strings."""
    codes, sorted_values = pd.factorize(values, sort=True)
    minimum_codes = pd.Series(codes, index=values.index).groupby(groups).transform("min")
    return pd.Series(sorted_values[minimum_codes.to_numpy()], index=values.index)
