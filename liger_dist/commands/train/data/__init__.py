"""From files to batches: sources -> rows -> examples -> tokens on disk -> the batch of a step."""
