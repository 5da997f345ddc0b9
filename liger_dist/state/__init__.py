"""What the code of a model may read: find it, notice when it changes, and put it back."""
