"""All that leans on SB3's internals. It fails loudly on anything that it does not know."""
