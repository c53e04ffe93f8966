"""Plumbing that belongs to no one part: files, the cache folder, checks, masks and transfers."""
