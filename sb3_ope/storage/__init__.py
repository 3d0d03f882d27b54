"""Datasets on disk: directories of append-only Parquet shards."""
