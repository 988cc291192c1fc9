"""From a summary's loads and stores to the formula of one element."""
