"""The `passes` artifact: what each step after tracing does to nodes and their metadata.

`snapshots` keeps each node's last logged metadata, and `edits` notes where new nodes come from.
`stages` has the places where a pass begins and ends. There, `runs` has `changes` compare the real
graph with its snapshot.
"""
