"""Makes the optimizer for `attach`, from the groups of the AdamW that the trainer itself makes."""
