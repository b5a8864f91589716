"""What a command's dataclass tells its users: its options, its help, and hints for other names."""

from shoal.usage.help import Section, help_of, sections_of, summary_of
from shoal.usage.hints import cure_for, foreign_table, is_foreign, refuse_unknown
from shoal.usage.options import Option, Positional, Repeated, flag_of, options_of

__all__: list[str] = []
