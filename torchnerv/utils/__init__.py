"""Plumbing that belongs to no one part: files, the cache folder, optional libraries, trees."""
