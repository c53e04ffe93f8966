"""The data of the recipes for signals: pairs of recordings, tables and streams of words."""
