"""The files that go with a model's weights. They are what a load keeps, and what a save writes or removes."""

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from loaders.files.folder import Files, Folder, HeldFiles, matching
from loaders.names import listing

VOCABULARIES = (
    *("tokenizer.json", "vocab.json", "vocab.txt", "sentencepiece.bpe.model"),
    *("tekken.json", "tokenizer.model", "tokenizer.model.v[0-9]", "tokenizer.model.v[0-9][0-9m]*"),
    *("spiece.model", "sentencepiece.model", "spm.model", "tokenizer.[0-9]*.json"),
)
TOKENIZER = (
    *VOCABULARIES,
    *("merges.txt", "bpe.codes", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
)
TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
PROCESSOR = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
GENERATION = "generation_config.json"
ALL = (*TOKENIZER, *TEMPLATES, *PROCESSOR, GENERATION)

_RELATIVE_IMPORT = re.compile(rb"^\s*(?:from\s+\.|import\s+\.|from\s+\.\s+import\s+)(\w+)", re.MULTILINE)


def present(files: Files, patterns: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name for pattern in patterns for name in files.glob(pattern)))


def contents(folder: Folder, names: Iterable[str]) -> dict[str, bytes]:
    return {name: folder.read(name) for name in folder.obtainable(names)}


class TextFiles(HeldFiles):
    """The files for text and images. Those in `absent` are on the Hub, which was out of reach at loading."""

    def __init__(self, path: Path, contents: Mapping[str, bytes], absent: Collection[str] = ()) -> None:
        super().__init__(path, contents)
        self.absent = frozenset(absent)

    def require(self, patterns: Iterable[str], purpose: str) -> None:
        """Refuse to go on without an absent file, since its default would silently take its place."""
        if needed := _matching_any(self.absent, patterns):
            raise FileNotFoundError(
                f"{purpose} needs {listing(needed)}, which the cache lacked when the Hub could not be "
                "reached; load the model once with a connection"
            )

    def replaced_by(self, own: "TextFiles") -> "TextFiles":
        """With an adapter's `own` tokenizer, templates and processor in place of these, each as a whole."""
        own_names = {*own.contents, *own.absent}
        has_vocabulary = bool(_matching_any(own_names, VOCABULARIES))
        replaced = list(TOKENIZER) if has_vocabulary else []
        if _matching_any(own_names, TEMPLATES) or own.object("tokenizer_config.json").get("chat_template"):
            replaced += TEMPLATES
        if _matching_any(own_names, PROCESSOR):
            replaced += PROCESSOR
        dropped = {*_matching_any({*self.contents, *self.absent}, replaced), *own_names}
        contents = {name: data for name, data in self.contents.items() if name not in dropped}
        for name, data in own.contents.items():
            # Many live adapters have copies of their base's files, which are then held once.
            contents[name] = self.contents[name] if self.contents.get(name) == data else data
        return TextFiles(
            own.path if has_vocabulary else self.path, contents, self.absent - dropped | own.absent
        )


def text_files(folder: Folder) -> TextFiles:
    names = present(folder, ALL)
    found = contents(folder, names)
    absent = set(names) - found.keys()
    if "tokenizer.json" in found:  # it is all that is read, and all that some tools download
        absent -= {*_matching_any(absent, VOCABULARIES), "merges.txt", "bpe.codes"}
    return TextFiles(folder.path, found, absent)


def _matching_any(names: Collection[str], patterns: Iterable[str]) -> list[str]:
    return sorted({name for pattern in patterns for name in matching(names, pattern)})


def code_files(folder: Folder, configs: Iterable[bytes]) -> dict[str, bytes]:
    """The Python files that `configs` name in an `auto_map`, and those that they import. None is ever run."""
    maps = (found for config in configs for found in re.findall(rb'"auto_map"\s*:\s*\{[^}]*', config))
    modules = {module for found in maps for module in re.findall(rb'"(\w+)\.\w+"', found)}
    code: dict[str, bytes] = {}
    while modules:
        names = sorted({f"{module.decode()}.py" for module in modules} - code.keys())
        found = contents(folder, filter(folder.has, names))
        modules = {module for text in found.values() for module in _RELATIVE_IMPORT.findall(text)}
        code |= found
    return code
