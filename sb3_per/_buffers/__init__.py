"""SB3's face on a store."""
