"""Buckets and other fsspec stores. Everything else works on their copies on the local disk."""
