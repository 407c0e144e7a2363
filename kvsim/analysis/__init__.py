"""What all the questions share: the runner, the test of a target, the search for a design, levers and intervals."""
