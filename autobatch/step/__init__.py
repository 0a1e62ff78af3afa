"""What one step is: forward, backward and the update."""
