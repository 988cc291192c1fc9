"""Which code can reach which element, and words for code that belongs to no layer."""
