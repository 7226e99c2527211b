"""Generated tables come back as they were written, and damaged ones never crash a reader."""

from contextlib import suppress

from hypothesis import example, given, settings
from hypothesis import strategies as st

from slp_lightning.data.formats import read_rows, stream_inputs
from slp_lightning.errors import InputError
from tests.formats.files import as_csv, labels_of, write

quick = settings(max_examples=100, derandomize=True, deadline=None, database=None)
texts = st.text(alphabet="ab é中,;|\t\n\"'#", min_size=1).map(str.strip).filter(bool)
label_sets = st.lists(st.sampled_from(["x", "007", "NA", "two words"]), unique=True).map(sorted)
PIECES = [
    *",;\t|\"\n\r []{}:'?\0",
    "text",
    "labels",
    "id",
    "image",
    "a.jpg",
    "1",
    "0",
    "1,5",
    "null",
    "é",
    "sep=",
]


@quick
@given(st.lists(st.tuples(texts, label_sets), max_size=6), st.sampled_from(",;\t"), st.booleans())
def test_round_trip(tmp_path_factory, rows, delimiter, as_utf16):
    rows = [*rows, ("last", ["007", "x"])]
    grid = [["text", "labels"], *([text, "|".join(labels)] for text, labels in rows)]
    content = as_csv(grid, delimiter=delimiter).encode("utf-16" if as_utf16 else "utf-8")
    found = read_rows(write(tmp_path_factory.getbasetemp() / "generated.csv", content))
    assert list(zip(found.inputs, labels_of(found), strict=True)) == rows


@quick
@given(
    st.lists(st.sampled_from(PIECES), max_size=30).map("".join), st.sampled_from(["text", "image", "table"])
)
@example("sep=;", "text")
def test_any_text_is_read_or_refused(tmp_path_factory, content, kind):
    path = write(tmp_path_factory.getbasetemp() / "damaged.csv", content)
    with suppress(InputError):
        rows = read_rows(path, kind=kind)
        assert len(rows.inputs) == len(rows.ids) == rows.targets.shape[0]
    with suppress(InputError):
        assert all(len(chunk.inputs) == len(chunk.ids) for chunk in stream_inputs(path, kind=kind))
