"""Which tokens of a record are learnt, under any chat template."""
