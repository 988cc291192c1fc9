"""Evasion: small changes to an image that change the binary's answer."""
