from dataclasses import dataclass

from shoal.training._options import read_toml, updated


@dataclass(frozen=True)
class Options:
    T_max: float = 1.0
    top_k: int = 1


def test_keys_find_their_fields_in_any_letter_case(tmp_path):
    (path := tmp_path / "config.toml").write_text("T_max = 2.5\nTop-K = 3\n")
    assert updated(Options(), read_toml(path), path) == Options(2.5, 3)
