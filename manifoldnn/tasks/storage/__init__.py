"""Model files, their migrations, tables and atomic writes."""
