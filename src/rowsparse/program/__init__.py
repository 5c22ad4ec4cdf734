"""Row programs: the one place where arithmetic is written, for every backend to render."""
