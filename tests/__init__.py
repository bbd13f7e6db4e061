"""A regular package, so that a stray `tests` in site-packages does not hide this one."""
