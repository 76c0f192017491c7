"""`lightron verify`: a stack and one process side by side."""
