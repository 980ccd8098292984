"""The `ocrnn` command: parsing and printing only."""
