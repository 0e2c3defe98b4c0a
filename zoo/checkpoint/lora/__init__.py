"""The caller's side of LoRA: everything between the options of a load and an adapter that the ranks can run.

- `options` reads `adapter=` and `lora=`.
- `new_adapter` makes the adapter that `lora={...}` describes.
- `leftovers` refuses an adapter that may already be merged into the weights beside it.
- `trained_base` checks a base against what the adapter recorded of it in training.
- `adaptation` has what an adapter changes about its base's config, and merges it into the base's tensors.
- `checks` checks a LoRA that is to stay apart from the base weights, to be trained or chosen for a request.

The other parts lie where the order of imports puts them:

- `loaders/formats/peft/` reads PEFT's files, matches an adapter's targets, and has the sums of a merge.
- `zoo/blocks/lora.py` has the layers that compute with a LoRA's factors.
- `zoo/rank/lora.py` and `zoo/rank/adapters.py` hold those factors on a rank.
- `zoo/client/adapters.py` adds adapters to a running model, and removes them.
"""
