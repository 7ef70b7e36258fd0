"""The lightning indexer."""
