"""What all stages are built from: the byte stream, and data-parallel steps over it."""
