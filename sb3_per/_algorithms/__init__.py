"""What connects the buffers to SB3's training loops."""
