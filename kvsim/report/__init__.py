"""Tables, plots and pages. Text from a trace or a user is never taken for markup here."""
