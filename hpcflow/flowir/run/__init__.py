"""What runs in workers. Every task pays for these imports, so they stay light."""
