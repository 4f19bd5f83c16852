"""How sequences become a model's inputs: padded rows, or one prefix tree."""
