"""Expert dispatch and combine among ranks."""
