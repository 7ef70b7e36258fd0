"""Paged caches: their formats, and what writes and reads them."""
