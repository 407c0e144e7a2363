"""What limits a simulated service, and what to buy or change. docs/diagnose.md has the definitions and thresholds."""
