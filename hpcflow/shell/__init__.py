"""Writing shell scripts, and putting text into them so that it stays text."""
