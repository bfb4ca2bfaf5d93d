"""Code that runs in a rank and knows no training framework."""
