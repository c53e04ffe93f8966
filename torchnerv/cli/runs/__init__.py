"""A training run: its settings, its folder and lock, and how it resumes or is found finished."""
