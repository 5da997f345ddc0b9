"""`liger-dist train`. Its flags and the files that it writes are public; the names in here are not."""
