"""The stages of a tokenizer, from bytes to tokens and back."""
