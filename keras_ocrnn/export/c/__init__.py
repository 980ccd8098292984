"""Compiles a stream's operators to C.

`lifting` turns them into the nodes of `program`, with `operators` and one of the two arithmetics. `histories` and
`schedule` rearrange the nodes, and `statements` and `files` write them out.
"""
