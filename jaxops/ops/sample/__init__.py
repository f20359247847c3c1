"""`sample`: the next token from logits, with temperature, top-k, top-p and min-p."""
