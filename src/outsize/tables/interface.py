"""What Outsize's other packages may import of `tables`, besides its public classes.

They reach a table's rows through `store_of(weight)`, and never ask which class of store it is.
"""

from outsize.tables.access import end_step, load_table, places_of
from outsize.tables.bundled import Earlier, TableFiles, TableTensors, open_table, saved_entries
from outsize.tables.export import as_packed, exportable, made_whole, on_first_worker, rows_kept
from outsize.tables.journal import Journal
from outsize.tables.packing import TableDtype, check_table_dtype
from outsize.tables.parameter import claim, is_saved_by_rows, is_table, misfit, parameter, store_of
from outsize.tables.publishing import Changes, PublishedFiles, changes_of
from outsize.tables.rows import Initial, Rows, readable
from outsize.tables.saved import KEY, WEIGHT, Saved, SavedRows
from outsize.tables.search import search_saved
from outsize.tables.sharded.access import check_can_stay_equal, key_counts, take_from_first
from outsize.tables.sharded.gradients import average, enrol
from outsize.tables.state_dict import fit_entries, with_weights
from outsize.tables.step.gradient import RowGradient, pieces_of
from outsize.tables.step.operator import look_up, lookups_in
from outsize.tables.step.update import Change, Numbers, Piece, update
from outsize.tables.stores.base import Store
from outsize.tables.stores.disk.cache import SLOT_BYTES
from outsize.tables.stores.disk.manifest import inspect_table, is_table_folder
from outsize.tables.stores.disk.partners import choose_partners
from outsize.tables.stores.disk.store import follow_snapshot, note_loaded_with
from outsize.tables.stores.read_only import parts_of, verifier_of, verify_blocks_on_use
from outsize.tables.stores.state import RowState, Slot, StateColumn, StateMemory
from outsize.tables.table import Table, is_recorded
from outsize.tables.usage import USED

__all__ = [  # noqa: RUF022
    # Any table's rows
    "Initial", "Rows", "Store", "Table", "is_recorded",
    "is_table", "parameter", "places_of", "store_of",
    # Optimizers
    "Change", "Numbers", "Piece", "RowGradient", "RowState", "Slot", "choose_partners", "claim",
    "end_step", "pieces_of", "update",
    # Workers
    "average", "check_can_stay_equal", "enrol", "key_counts", "take_from_first",
    # Saved rows
    "USED", "fit_entries", "is_saved_by_rows", "misfit", "with_weights",
    "KEY", "SLOT_BYTES", "Saved", "SavedRows", "StateColumn", "StateMemory", "WEIGHT",
    "follow_snapshot", "inspect_table", "is_table_folder", "load_table", "note_loaded_with",
    # Writing a bundle
    "Earlier", "TableDtype", "TableFiles", "TableTensors", "as_packed", "check_table_dtype",
    "exportable", "made_whole", "on_first_worker", "rows_kept",
    # Publishing
    "Changes", "Journal", "PublishedFiles", "changes_of",
    # Running a bundle
    "look_up", "open_table", "saved_entries", "search_saved", "verifier_of",
    "lookups_in", "readable", "parts_of", "verify_blocks_on_use",
]  # fmt: skip
