"""Collecting predictions in memory or in Parquet files."""
