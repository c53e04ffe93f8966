"""darknet's penalty on correlated filters: `reference` is the definition, and `gram` is fast."""
