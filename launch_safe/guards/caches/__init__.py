"""The `caches` guard: files that ranks on any node compile or copy, and then share."""
