"""Images and labels, as users have them."""
