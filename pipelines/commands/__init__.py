"""What the commands do beside generating: export, inspect, verify, benchmark and batch files."""
