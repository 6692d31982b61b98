"""From the explanations of a sample's objects to each class's concepts."""
