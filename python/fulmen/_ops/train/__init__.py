"""Training the indexer."""
