"""The `save_on_each_node` guard.

Upstream, in every version, takes the script's word. True on a shared disk makes the node
leaders write the same files at once; false on private disks leaves every other node empty.
"""
