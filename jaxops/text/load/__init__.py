"""From files on disk or on the Hub to the JSON that describes a tokenizer."""
