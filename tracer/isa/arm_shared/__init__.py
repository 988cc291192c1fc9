"""What AArch64 and 32-bit ARM have in common. Operations go by their AArch64 names."""
