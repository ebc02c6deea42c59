"""Networks and policies, as ordinary classes."""
