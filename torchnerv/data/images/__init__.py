"""Images for the recipes: what a path holds, and the DataModule."""
