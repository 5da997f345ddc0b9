"""The command line: run, plan, check and train."""
