"""`load_tokenizer`: from files on disk or on the Hub to a tokenizer's tables, in NumPy."""
