"""What users call: `zoo.load`, `zoo.plan` and the `Model`."""
