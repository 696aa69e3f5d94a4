"""What transformers knows of a checkpoint: its class, its layers and its tokenizer."""
