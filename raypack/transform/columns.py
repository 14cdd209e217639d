"""Columns that the Loader adds to compact rows for the transform."""

SOURCE_ID = "raypack:source_id"  # becomes `source_ids`
NOISE_KEY = "raypack:noise_key"  # tells a row's dropout from that of other sources and passes, in place of the epoch
STORED_SEED = "raypack:stored_seed"  # the rows are stored tensors, and get the masks that this seed gave them then

# The entries of a batch from `pack(share_prefixes=True)`. A node of its prefix tree is a token that is computed.
TREE_NODES = "tree_nodes"  # for each cell: its node
TREE_CELLS = "tree_cells"  # for each node: a cell that has its token and position
TREE_ENDS = "tree_ends"  # for each node: the first node after its subtree
