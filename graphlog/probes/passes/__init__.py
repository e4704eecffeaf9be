"""The `passes` artifact: what each step after tracing does to nodes and their metadata.

`shadows` remembers each node as the log last told it, and `edits` notes where new nodes come from. At the edges of a
pass (`scopes`, at the places that `sites` lists) `changes` compares the real graph with its shadow.
"""

from graphlog.probes.passes import edits, kernels, merges, sites

PATCHES = (*edits.PATCHES, *sites.PATCHES, *merges.PATCHES, *kernels.PATCHES)
