"""Bare-metal ARM firmware: flash images, their start-up code, and the search for a network in them."""
