"""What only a flag or a kind of env asks for. Each is imported then, and not before."""
