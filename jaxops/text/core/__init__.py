"""What every stage is made of: the byte stream, and data-parallel steps over it."""
