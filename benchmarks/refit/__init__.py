"""Times forced plans of the Hopper kernel, and fits the planner's constants to them."""
