"""The fine-tuning run behind `zoo train`. Start reading at `run.py`."""
