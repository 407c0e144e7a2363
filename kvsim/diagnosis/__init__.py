"""What limits a cache, and what to change. docs/diagnose.md has the definitions and thresholds."""
