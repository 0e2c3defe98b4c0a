"""The files that go with a model's weights: its tokenizer, chat templates, processor and generation config.

A load keeps them in memory, and a save writes or removes them.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from loaders.errors import listing
from loaders.files.folder import Files, Folder, InMemoryFiles, matching

# These are glob patterns.
VOCABULARIES = (
    "tokenizer.json",
    "vocab.json",
    "vocab.txt",
    "sentencepiece.bpe.model",
    "tekken.json",
    "tokenizer.model",
    "tokenizer.model.v[0-9]",
    "tokenizer.model.v[0-9][0-9m]*",
    "spiece.model",
    "sentencepiece.model",
    "spm.model",
    "tokenizer.[0-9]*.json",
)
_MERGES = ("merges.txt", "bpe.codes")
TOKENIZER = (*VOCABULARIES, *_MERGES, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
PROCESSOR = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
GENERATION = "generation_config.json"
ALL = (*TOKENIZER, *TEMPLATES, *PROCESSOR, GENERATION)

_AUTO_MAP = re.compile(rb'"auto_map"\s*:\s*\{[^}]*')
_MODULE_OF_CLASS = re.compile(rb'"(\w+)\.\w+"')  # as in "modeling_baichuan.BaichuanForCausalLM"
_RELATIVE_IMPORT = re.compile(rb"^\s*(?:from\s+\.|import\s+\.|from\s+\.\s+import\s+)(\w+)", re.MULTILINE)


def present(files: Files, patterns: Iterable[str]) -> list[str]:
    """The names of the files that match any pattern, once each, in the order of the patterns."""
    return list(dict.fromkeys(name for pattern in patterns for name in files.glob(pattern)))


def contents(folder: Folder, names: Iterable[str]) -> dict[str, bytes]:
    """Read the named files, but for those that are on a Hub that is out of reach."""
    return {name: folder.read(name) for name in folder.obtainable(names)}


class TextFiles(InMemoryFiles):
    """A model's companion files. Those in `absent` are on the Hub, which was out of reach at loading."""

    def __init__(self, path: Path, contents: Mapping[str, bytes], absent: Collection[str] = ()) -> None:
        super().__init__(path, contents)
        self.absent = frozenset(absent)

    def require(self, patterns: Iterable[str], purpose: str) -> None:
        """Raise if an absent file matches a pattern, since a default would silently take the file's place."""
        if needed := _matching_any(self.absent, patterns):
            raise FileNotFoundError(
                f"{purpose} needs {listing(needed)}, which the cache lacked when the Hub could not be "
                "reached; load the model once with a connection"
            )

    def replaced_by(self, adapter: "TextFiles") -> "TextFiles":
        """These files, with an adapter's tokenizer, templates and processor in place of ours, each whole."""
        adapter_names = {*adapter.contents, *adapter.absent}
        has_vocabulary = bool(_matching_any(adapter_names, VOCABULARIES))
        has_template_file = bool(_matching_any(adapter_names, TEMPLATES))
        replaced_patterns: list[str] = []
        if has_vocabulary:
            replaced_patterns += TOKENIZER
        if has_template_file or adapter.object("tokenizer_config.json").get("chat_template"):
            replaced_patterns += TEMPLATES
        if _matching_any(adapter_names, PROCESSOR):
            replaced_patterns += PROCESSOR

        base_names = {*self.contents, *self.absent}
        dropped = adapter_names.union(_matching_any(base_names, replaced_patterns))
        combined = {name: data for name, data in self.contents.items() if name not in dropped}
        for name, data in adapter.contents.items():
            # Many adapters may be loaded at once, with copies of their base's files. Those are held once.
            is_copy = self.contents.get(name) == data
            combined[name] = self.contents[name] if is_copy else data
        path = adapter.path if has_vocabulary else self.path
        return TextFiles(path, combined, absent=(self.absent - dropped) | adapter.absent)


def text_files(folder: Folder) -> TextFiles:
    """Read a folder's companion files into memory."""
    names = present(folder, ALL)
    files = contents(folder, names)
    absent = set(names) - files.keys()
    if "tokenizer.json" in files:
        # No other vocabulary is read beside this one, and some tools download no other.
        absent.difference_update(_matching_any(absent, (*VOCABULARIES, *_MERGES)))
    return TextFiles(folder.path, files, absent)


def code_files(folder: Folder, configs: Iterable[bytes]) -> dict[str, bytes]:
    """The Python files that `configs` name in an `auto_map`, and those that they import. None is ever run."""
    modules: set[bytes] = set()
    for config in configs:
        for auto_map in _AUTO_MAP.findall(config):
            modules.update(_MODULE_OF_CLASS.findall(auto_map))
    code: dict[str, bytes] = {}
    while modules:
        unread = sorted({f"{module.decode()}.py" for module in modules} - code.keys())
        new_code = contents(folder, filter(folder.has, unread))
        code |= new_code
        modules = {module for text in new_code.values() for module in _RELATIVE_IMPORT.findall(text)}
    return code


def _matching_any(names: Collection[str], patterns: Iterable[str]) -> list[str]:
    return sorted({name for pattern in patterns for name in matching(names, pattern)})
