"""SQL over a log, with DuckDB."""
