"""The words of a text that match a label's name."""

from dataclasses import dataclass

from slp_lightning.models.name_matches import name_words, stem
from slp_lightning.reranking.sources import Names
from slp_lightning.reranking.stage import Stage
from slp_lightning.reranking.terms import plain_name

_SHORTEST_INSIDE = 4


def matches_word(word: str, of_name: str, inside: bool = False) -> bool:
    """Whether a text's word starts with the stem of a name's word, or with `inside`, has it anywhere.

    >>> [matches_word(word, "ship") for word in ("ships", "airship")], matches_word("airship", "ship", True)
    ([True, False], True)
    """
    if (start := stem(of_name)) is None:
        return word == of_name
    return start in word if inside and len(start) >= _SHORTEST_INSIDE else word.startswith(start)


@dataclass(frozen=True)
class NameMatches:
    """The matches of a model that reads its labels' names. A reranker also finds them within compounds."""

    label_names: list[str]
    is_reranked: bool

    @classmethod
    def of(
        cls, label_names: list[str], stage: Stage | None, network_reads_names: bool
    ) -> "NameMatches | None":
        if stage and any(isinstance(one, Names) for one in stage.sources):
            return cls(label_names, True)
        return cls(label_names, False) if network_reads_names else None

    def find(self, words: list[str], label: int) -> list[str]:
        name = self.label_names[label]
        own = plain_name(name).split() if self.is_reranked else name_words(name)
        return [word for word in words if any(matches_word(word, one, self.is_reranked) for one in own)]
