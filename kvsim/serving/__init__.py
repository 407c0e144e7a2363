"""The driver behind `kvsim simulate`: a `Setup` is worked out into a `Scenario`, which an engine runs."""
